/* The fopen of bundled libraries. Distributions keep certificates and settings in different
 * places, and a library knows only one. buildkit compiles this with OTHER_PLACES: pairs of a path,
 * and another to try if there is no such file. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>

static const char *const other_places[][2] = {OTHER_PLACES};

FILE *buildkit_fopen(const char *path, const char *mode) {
    FILE *file = fopen64(path, mode);
    for (size_t row = 0; row < sizeof other_places / sizeof *other_places; row++)
        if (!file && errno == ENOENT && mode[0] == 'r' && !strcmp(path, other_places[row][0]))
            file = fopen64(other_places[row][1], mode);
    return file;
}

FILE *buildkit_fopen64(const char *path, const char *mode) __attribute__((alias("buildkit_fopen")));
