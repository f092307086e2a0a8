/* Memory and strings, and the reading of integers, which since C23 may start with 0b. */
#include "compat.h"

#include <ctype.h>
#include <limits.h>
#include <locale.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <wchar.h>
#include <wctype.h>

_Noreturn void __chk_fail(void);

EXPORT void *COMPAT(reallocarray)(void *memory, size_t count, size_t size)
{
    if (!__builtin_mul_overflow(count, size, &size))
        return realloc(memory, size);
    errno = ENOMEM;
    return NULL;
}

EXPORT void COMPAT(explicit_bzero)(void *memory, size_t size) { memset(memory, 0, size); }

EXPORT size_t COMPAT(strlcpy)(char *to, const char *from, size_t size)
{
    if (size)
        *(char *)mempcpy(to, from, strnlen(from, size - 1)) = 0;
    return strlen(from);
}

EXPORT size_t COMPAT(strlcat)(char *to, const char *from, size_t size)
{
    size_t used = strnlen(to, size);
    return used + COMPAT(strlcpy)(to + used, from, size - used);
}

/* _FORTIFY_SOURCE calls these, with the room that the compiler knows of. */
static size_t checked(size_t size, size_t room)
{
    if (size > room)
        __chk_fail();
    return size;
}

EXPORT void COMPAT(__explicit_bzero_chk)(void *memory, size_t size, size_t room)
{
    memset(memory, 0, checked(size, room));
}

EXPORT size_t COMPAT(__strlcpy_chk)(char *to, const char *from, size_t size, size_t room)
{
    return COMPAT(strlcpy)(to, from, checked(size, room));
}

EXPORT size_t COMPAT(__strlcat_chk)(char *to, const char *from, size_t size, size_t room)
{
    return COMPAT(strlcat)(to, from, checked(size, room));
}

/* Return the value of binary digits with their sign, as strtol or strtoul limits it. */
static unsigned long with_sign(unsigned long size, bool overflow, bool negative, bool is_signed)
{
    unsigned long limit = is_signed ? (unsigned long)LONG_MAX + negative : ULONG_MAX;
    if (!overflow && size <= limit)
        return negative ? -size : size;
    errno = ERANGE;
    return limit;
}

/* The body of a function like strtol: read a number with 0b here, and leave others to `old`. */
#define READ_INTEGER(old, is_space, is_signed) \
    { \
        __auto_type next = text; \
        while (is_space) \
            next++; \
        bool negative = *next == '-', overflow = false; \
        next += negative || *next == '+'; \
        if ((base != 0 && base != 2) || next[0] != '0' || (next[1] | 32) != 'b' || \
            (next[2] | 1) != '1') \
            return old; \
        unsigned long size = 0; \
        for (next += 2; (*next | 1) == '1'; next++) { \
            overflow |= size >> 63; \
            size = size << 1 | (*next & 1); \
        } \
        if (end) \
            *end = (void *)next; \
        return with_sign(size, overflow, negative, is_signed); \
    }

#define INTEGER_READERS(suffix, is_signed) \
    EXPORT long COMPAT(__isoc23_strto##suffix)(const char *text, char **end, int base) \
        READ_INTEGER(strto##suffix(text, end, base), isspace((unsigned char)*next), is_signed) \
    EXPORT long COMPAT(__isoc23_strto##suffix##_l)(const char *text, char **end, int base, \
                                                   locale_t locale) \
        READ_INTEGER(strto##suffix##_l(text, end, base, locale), \
                     isspace_l((unsigned char)*next, locale), is_signed) \
    EXPORT long COMPAT(__isoc23_wcsto##suffix)(const wchar_t *text, wchar_t **end, int base) \
        READ_INTEGER(wcsto##suffix(text, end, base), iswspace(*next), is_signed)

INTEGER_READERS(l, true)
INTEGER_READERS(ul, false)
/* On these CPUs, long long and intmax_t are long. */
ALIAS(__isoc23_strtoll, __isoc23_strtol);
ALIAS(__isoc23_strtoimax, __isoc23_strtol);
ALIAS(__isoc23_strtoull, __isoc23_strtoul);
ALIAS(__isoc23_strtoumax, __isoc23_strtoul);
ALIAS(__isoc23_strtoll_l, __isoc23_strtol_l);
ALIAS(__isoc23_strtoull_l, __isoc23_strtoul_l);
ALIAS(__isoc23_wcstoll, __isoc23_wcstol);
ALIAS(__isoc23_wcstoull, __isoc23_wcstoul);

/* A stream on a buffer of `size` bytes, of which `used` have contents. */
struct memory_file {
    char *bytes;
    size_t size, used, position;
    bool appends;
    char own_bytes[];
};

static ssize_t read_memory(void *cookie, char *to, size_t size)
{
    struct memory_file *file = cookie;
    size = MIN(size, file->used - MIN(file->used, file->position));
    memcpy(to, file->bytes + file->position, size);
    file->position += size;
    return size;
}

static ssize_t write_memory(void *cookie, const char *from, size_t size)
{
    struct memory_file *file = cookie;
    size_t start = file->appends ? file->used : file->position;
    bool needs_end = !size || from[size - 1];
    if (size > file->size - start && file->position + needs_end >= file->size)
        return fail(ENOSPC) + 1;
    size = MIN(size, file->size - start);
    memcpy(file->bytes + start, from, size);
    file->position = start + size;
    if (file->position > file->used) {
        file->used = file->position;
        if (needs_end && (file->used < file->size || !file->appends))
            file->bytes[MIN(file->used, file->size - 1)] = 0;
    }
    return size;
}

static int seek_memory(void *cookie, off64_t *offset, int from)
{
    struct memory_file *file = cookie;
    size_t base = from == SEEK_SET ? 0 : from == SEEK_CUR ? file->position : file->used;
    size_t position = base + *offset;
    if (position > file->size)
        return fail(EINVAL);
    *offset = file->position = position;
    return 0;
}

static int close_memory(void *cookie)
{
    free(cookie);
    return 0;
}

/* The old one refuses an empty buffer, and has other rules for its end. */
EXPORT FILE *COMPAT(fmemopen)(void *bytes, size_t size, const char *mode)
{
    struct memory_file *file = calloc(1, sizeof *file + (bytes ? 0 : MIN(size, SIZE_MAX / 2)));
    if (!file)
        return NULL;
    *file = (struct memory_file){bytes ?: file->own_bytes, size, .appends = *mode == 'a'};
    if (size && mode[0] == 'w' && mode[1] == '+')
        file->bytes[0] = 0;
    if (bytes && *mode == 'r')
        file->used = size;
    if (file->appends)
        file->position = file->used = strnlen(file->bytes, size);
    cookie_io_functions_t functions = {read_memory, write_memory, seek_memory, close_memory};
    FILE *stream = fopencookie(file, mode, functions);
    if (!stream)
        free(file);
    return stream;
}

int __isoc99_fscanf(FILE *, const char *, ...);
int __isoc99_vfscanf(FILE *, const char *, va_list);
int __isoc99_vsscanf(const char *, const char *, va_list);

/* One conversion of a scanf format, such as %2$*8lli. */
struct conversion {
    const char *start, *flags, *modifier, *letter, *end;
    long position, width;
    bool is_stored;
    size_t size; /* of an integer */
};

/* Find the first conversion in a format. Return false if it has none. */
static bool next_conversion(const char *format, struct conversion *c)
{
    while ((format = strchr(format, '%')) && format[1] == '%')
        format += 2;
    if (!format)
        return false;
    char *next;
    c->start = format;
    c->position = strtol(format + 1, &next, 10);
    c->position = *next == '$' ? c->position : 0;
    c->flags = c->position ? next + 1 : format + 1;
    size_t flags = strspn(c->flags, "*'I");
    c->is_stored = !memchr(c->flags, '*', flags);
    c->width = strtol(c->flags + flags, &next, 10) ?: LONG_MAX;
    c->modifier = next;
    if (*next == 'w') { /* %w16d is for int16_t, and %wf16d for int_fast16_t. */
        bool is_fast = next[1] == 'f';
        c->size = strtol(next + 1 + is_fast, &next, 10) / 8;
        c->size = is_fast && c->size > 1 ? 8 : c->size;
    } else {
        next += strspn(next, "hlLqjztm");
        c->size = next == c->modifier ? 4 : *c->modifier != 'h' ? 8 : 3 - (next - c->modifier);
    }
    c->letter = next;
    if (*next == '[')
        next += 1 + (next[1] == '^'), next = strchrnul(next + !!*next, ']');
    c->end = next + !!*next;
    return true;
}

static bool needs_c23(const char *format)
{
    for (struct conversion c; next_conversion(format, &c); format = c.end)
        if (*c.letter == 'i' || *c.letter == 'b' || *c.modifier == 'w')
            return true;
    return false;
}

/* Read a binary number for %i or %b. Return how many characters it had, or 0 if there is none. */
static int scan_binary(FILE *stream, const struct conversion *c, unsigned long *value)
{
    int seen[3], count = 0, next = getc(stream);
    bool negative = next == '-', overflow = false, is_binary = *c->letter == 'b';
    bool has_sign = negative || next == '+';
    if (has_sign)
        seen[count++] = next, next = getc(stream);
    if (next == '0' && count + 2 <= c->width) {
        seen[count++] = next, next = getc(stream);
        if ((next | 32) == 'b')
            count++, next = getc(stream), is_binary = true;
    }
    unsigned long size = 0;
    for (; is_binary && (next | 1) == '1' && count < c->width; count++, next = getc(stream)) {
        overflow |= size >> 63;
        size = size << 1 | (next & 1);
    }
    ungetc(next, stream);
    while (!is_binary && count)
        ungetc(seen[--count], stream);
    *value = with_sign(size, overflow, negative, *c->letter == 'i');
    return count > has_sign ? count : 0;
}

/* Read one conversion into `target`. Return how many characters it had, or -1 if it failed. */
static int scan_conversion(FILE *stream, const struct conversion *c, void *target, int *result)
{
    char format[c->end - c->flags + 8];
    unsigned long value;
    int count = -1, spaces = 0;
    bool is_integer = strchr("ibdouxX", *c->letter);
    if (*c->letter == 'i' || *c->letter == 'b') {
        __isoc99_fscanf(stream, " %n", &spaces);
        *result = feof(stream) ? EOF : 0;
        count = scan_binary(stream, c, &value) ?: -1;
    }
    if (count < 0 && *c->letter != 'b') {
        const char *rest = is_integer ? c->letter : c->modifier;
        sprintf(format, "%%%.*s%s%.*s%%n", (int)(c->modifier - c->flags), c->flags,
                is_integer ? "l" : "", (int)(c->end - rest), rest);
        void *first = !c->is_stored ? &count : is_integer ? &value : target;
        *result = __isoc99_fscanf(stream, format, first, &count);
    }
    if (count >= 0 && is_integer && c->is_stored)
        memcpy(target, &value, c->size);
    return count < 0 ? -1 : spaces + count;
}

/* Read the text between two conversions. Return as scan_conversion does. */
static int scan_text(FILE *stream, const char *start, const char *end, int *result)
{
    char format[end - start + sizeof "%n"];
    int count = -1;
    strcpy(mempcpy(format, start, end - start), "%n");
    *result = __isoc99_fscanf(stream, format, &count);
    return count;
}

static void *argument_at(va_list arguments, long position)
{
    va_list copy;
    void *found = NULL;
    va_copy(copy, arguments);
    while (position--)
        found = va_arg(copy, void *);
    va_end(copy);
    return found;
}

/* Hand a format to the old fscanf piece by piece, but for the pieces that it does not know. */
EXPORT int COMPAT(__isoc23_vfscanf)(FILE *stream, const char *format, va_list arguments)
{
    if (!needs_c23(format))
        return __isoc99_vfscanf(stream, format, arguments);
    long total = 0, used = 0;
    int stored = 0, result = 0, count;
    flockfile(stream);
    for (struct conversion c;; format = c.end) {
        bool has_more = next_conversion(format, &c);
        count = scan_text(stream, format, has_more ? c.start : strchr(format, 0), &result);
        if (count < 0 || !has_more)
            break;
        total += count;
        void *target = c.is_stored ? argument_at(arguments, c.position ?: ++used) : NULL;
        if (*c.letter == 'n') {
            if (target)
                memcpy(target, &total, c.size);
            continue;
        }
        if ((count = scan_conversion(stream, &c, target, &result)) < 0)
            break;
        total += count;
        stored += c.is_stored;
    }
    funlockfile(stream);
    return !stored && result == EOF ? EOF : stored;
}

EXPORT int COMPAT(__isoc23_vsscanf)(const char *text, const char *format, va_list arguments)
{
    if (!needs_c23(format))
        return __isoc99_vsscanf(text, format, arguments);
    FILE *stream = COMPAT(fmemopen)((void *)text, strlen(text), "r");
    if (!stream)
        return EOF;
    int result = COMPAT(__isoc23_vfscanf)(stream, format, arguments);
    fclose(stream);
    return result;
}

#define WITH_ARGUMENTS(function, source) \
    { \
        va_list arguments; \
        va_start(arguments, format); \
        int result = COMPAT(function)(source, format, arguments); \
        va_end(arguments); \
        return result; \
    }

EXPORT int COMPAT(__isoc23_sscanf)(const char *text, const char *format, ...)
    WITH_ARGUMENTS(__isoc23_vsscanf, text)
EXPORT int COMPAT(__isoc23_fscanf)(FILE *stream, const char *format, ...)
    WITH_ARGUMENTS(__isoc23_vfscanf, stream)
EXPORT int COMPAT(__isoc23_scanf)(const char *format, ...)
    WITH_ARGUMENTS(__isoc23_vfscanf, stdin)
