/* Leads a bundled library to its plugins or data, which lie in the wheel beside this library.
 * buildkit compiles it with PLACE, the library's documented VARIABLE, and the PRIVATE name
 * that the bundled copy reads in its place. A value that the user has set wins. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void set_variable(void) {
    Dl_info self;
    char *file, *value;
    if (!dladdr((void *)set_variable, &self) || !(file = realpath(self.dli_fname, NULL))) return;
    *strrchr(file, '/') = '\0';
    if (asprintf(&value, "%s/%s", file, PLACE) >= 0) {
        setenv(PRIVATE, getenv(VARIABLE) ? getenv(VARIABLE) : value, 1);
        free(value);
    }
    free(file);
}
