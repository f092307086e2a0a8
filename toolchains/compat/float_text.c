/* Floating-point numbers to and from text. A format is %, an optional precision, and a letter. */
#include "compat.h"

#include <ctype.h>
#include <fenv.h>
#include <langinfo.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int precision_of(const char *format) { return format[1] == '.' ? atoi(format + 2) : -1; }
static char letter_of(const char *format) { return format[strlen(format) - 1]; }

EXPORT int COMPAT(strfromd)(char *text, size_t size, const char *format, double x)
{
    return snprintf(text, size, format, x);
}

EXPORT int COMPAT(strfromf)(char *text, size_t size, const char *format, float x)
{
    return snprintf(text, size, format, x);
}

EXPORT int COMPAT(strfroml)(char *text, size_t size, const char *format, long double x)
{
    char long_format[] = {'%', '.', '*', 'L', letter_of(format), 0};
    return snprintf(text, size, long_format, precision_of(format), x);
}

/* No binary128 number, nor the middle between two, has more significant digits. */
#define MOST_DIGITS 11600
#define ONE ((unsigned __int128)1 << 112)

/* The exact digits of a number, as values, of which `point` come before the point. */
struct digits {
    unsigned char at[2 * MOST_DIGITS + 200];
    int count, point, base;
};

static int digit(const struct digits *d, long i) { return i >= 0 && i < d->count ? d->at[i] : 0; }

/* Put the decimal digits of a number in front of the others. */
static void prepend(struct digits *d, unsigned __int128 number)
{
    unsigned char added[40];
    int count = 0;
    for (; number; number /= 10)
        added[sizeof added - ++count] = number % 10;
    memmove(d->at + count, d->at, d->count);
    memcpy(d->at, added + sizeof added - count, count);
    d->count += count;
    d->point += count;
}

/* Multiply by 2^exponent. For a negative one, 2^-n is 5^n / 10^n. */
static void scale(struct digits *d, int exponent)
{
    for (int left = abs(exponent); left;) {
        uint64_t factor = 1, carry = 0;
        for (; left && factor < UINT64_MAX / 50; left--)
            factor *= exponent < 0 ? 5 : 2;
        for (int i = d->count; i--; carry /= 10)
            d->at[i] = (carry += d->at[i] * factor) % 10;
        prepend(d, carry);
    }
    d->point += exponent < 0 ? exponent : 0;
}

/* Return whether the current mode rounds an inexact number away from zero. */
static bool rounds_up(bool is_nearer_up, bool negative)
{
    int mode = fegetround();
    return mode == FE_TONEAREST ? is_nearer_up : mode == (negative ? FE_DOWNWARD : FE_UPWARD);
}

static void drop_trailing_zeros(struct digits *d)
{
    while (d->count && !d->at[d->count - 1])
        d->count--;
}

/* Round to the first `kept` digits, in the current rounding mode. */
static void round_to(struct digits *d, long kept, bool negative)
{
    drop_trailing_zeros(d);
    if (kept >= d->count || !d->count)
        return;
    int excess = 2 * digit(d, kept) - d->base;
    bool is_nearer_up = excess > 0 || (!excess && (kept + 1 < d->count || digit(d, kept - 1) % 2));
    bool up = rounds_up(is_nearer_up, negative);
    d->count = kept > 0 ? kept : 0;
    while (up && d->count && d->at[d->count - 1] == d->base - 1)
        d->count--;
    if (up && d->count) {
        d->at[d->count - 1]++;
    } else if (up) {
        d->point += kept < 0 ? 1 - kept : 1;
        d->at[d->count++] = 1;
    }
    drop_trailing_zeros(d);
}

/* A buffer that counts what does not fit. */
struct output {
    char *text;
    size_t size, length;
    bool is_upper;
};

static void put(struct output *out, const char *text)
{
    for (; *text; text++, out->length++)
        if (out->length + 1 < out->size)
            out->text[out->length] = out->is_upper && *text >= 'a' ? *text - 32 : *text;
}

static void put_digits(struct output *out, const struct digits *d, int point, long decimals)
{
    for (long i = point > 0 ? 0 : point - 1; i < point + decimals; i++) {
        put(out, i == point ? nl_langinfo(RADIXCHAR) : "");
        put(out, (char[]){"0123456789abcdef"[digit(d, i)], 0});
    }
}

static void put_finite(struct output *out, char style, long precision, unsigned __int128 mantissa,
                       int exponent, bool negative)
{
    struct digits d;
    char suffix[16] = "";
    d.count = 0;
    d.point = !mantissa;
    d.base = style == 'a' ? 16 : 10;
    if (style == 'a') {
        for (int shift = 112; shift >= 0; shift -= 4)
            d.at[d.count++] = mantissa >> shift & 15;
        round_to(&d, precision < 0 ? d.count : precision + 1, negative);
        sprintf(suffix, "p%+d", mantissa ? exponent : 0);
        put(out, "0x");
        put_digits(out, &d, 1, precision >= 0 ? precision : d.count ? d.count - 1 : 0);
        return put(out, suffix);
    }
    prepend(&d, mantissa);
    scale(&d, mantissa ? exponent - 112 : 0);
    precision = precision < 0 ? 6 : precision;
    if (style == 'g') {
        round_to(&d, precision ?: 1, negative);
        style = d.point < -3 || d.point > (precision ?: 1) ? 'e' : 'f';
        precision = d.count - (style == 'e' ? 1 : d.point);
        precision = precision < 0 ? 0 : precision;
    }
    round_to(&d, precision + (style == 'e' ? 1 : d.point), negative);
    if (style == 'e')
        sprintf(suffix, "e%+03d", d.point - 1);
    put_digits(out, &d, style == 'e' ? 1 : d.point, precision);
    put(out, suffix);
}

EXPORT int COMPAT(strfromf128)(char *text, size_t size, const char *format, _Float128 x)
{
    unsigned __int128 bits;
    memcpy(&bits, &x, sizeof bits);
    int exponent = bits >> 112 & 0x7fff;
    bool negative = bits >> 127;
    struct output out = {text, size, 0, letter_of(format) < 'a'};
    put(&out, negative ? "-" : "");
    if (exponent == 0x7fff)
        put(&out, bits % ONE ? "nan" : "inf");
    else
        put_finite(&out, letter_of(format) | 32, precision_of(format),
                   bits % ONE + (exponent ? ONE : 0), (exponent ?: 1) - 16383, negative);
    if (size)
        text[out.length < size ? out.length : size - 1] = 0;
    return out.length;
}

static _Float128 from_bits(unsigned __int128 bits, bool negative)
{
    _Float128 result;
    memcpy(&result, &bits, sizeof result);
    return negative ? -result : result;
}

/* Round mantissa * 2^exponent. The lowest bit is set if any further ones were dropped. */
static _Float128 to_binary128(unsigned __int128 mantissa, long exponent, bool negative)
{
    for (; mantissa < ONE << 13; exponent--)
        mantissa *= 2;
    long biased = exponent + 125 + 16383;
    for (int steps = 0; biased < 1 && steps < 128; biased++, steps++)
        mantissa = mantissa / 2 | mantissa % 2;
    int rest = mantissa % 8192;
    unsigned __int128 bits = mantissa / 8192;
    bool was_tiny = bits < ONE;
    bits += rest && rounds_up(rest + bits % 2 > 4096, negative);
    bits += (biased < 1 ? 0 : biased > 0x7fff ? 0x7ffe : biased - 1) * ONE;
    if (bits >= 0x7fff * ONE || (rest && PER_ARCH(bits < ONE, was_tiny)))
        errno = ERANGE;
    if (bits >= 0x7fff * ONE)
        bits = 0x7fff * ONE - !rounds_up(true, negative);
    return from_bits(bits, negative);
}

/* Read the digits of a number, and return its exponent. */
static long read_digits(struct digits *d, const char *next, const char *end)
{
    bool is_fraction = false;
    for (; next < end && (*next | 32) != (d->base == 16 ? 'p' : 'e'); next++) {
        int value = isdigit(*next) ? *next - '0' : (*next | 32) - 'a' + 10;
        if (!isxdigit((unsigned char)*next)) {
            is_fraction = true;
        } else if (!value && !d->count) {
            d->point -= is_fraction;
        } else {
            d->point += !is_fraction;
            if (d->count < MOST_DIGITS)
                d->at[d->count++] = value;
            else
                d->at[d->count - 1] |= value != 0;
        }
    }
    int before = errno;
    long exponent = next < end ? strtol(next + 1, NULL, 10) : 0;
    errno = before;
    return exponent > 1L << 40 ? 1L << 40 : exponent < -(1L << 40) ? -(1L << 40) : exponent;
}

/* strtold knows the syntax, and says where the number ends. Its digits are then read exactly. */
EXPORT _Float128 COMPAT(strtof128)(const char *text, char **end)
{
    char *after;
    int before = errno;
    long double rough = strtold(text, &after);
    errno = before;
    if (end)
        *end = after;
    while (text < after && (isspace((unsigned char)*text) || *text == '-' || *text == '+'))
        text++;
    if (text == after || (*text | 32) == 'i')
        return rough;
    if ((*text | 32) == 'n') { /* nan(123) has a payload. */
        char *close = NULL;
        unsigned long payload = after - text > 3 ? strtoul(text + 4, &close, 0) : 0;
        payload = close == after - 1 ? payload : 0;
        return from_bits(0x7fff * ONE | ONE / 2 | payload, signbit(rough));
    }
    struct digits d;
    d.count = d.point = 0;
    d.base = after - text > 2 && (text[1] | 32) == 'x' ? 16 : 10;
    long exponent = read_digits(&d, text + (d.base == 16 ? 2 : 0), after);
    if (!d.count)
        return rough;
    int whole = 30;
    if (d.base == 16) {
        exponent += 4L * (d.point - whole);
    } else {
        exponent += d.point; /* Beyond these limits, every number overflows or underflows. */
        d.point = exponent > 4940 ? 4940 : exponent < -4970 ? -4970 : exponent;
        exponent = d.point * 3.321928094887362 - 121;
        scale(&d, -exponent);
        whole = d.point;
    }
    unsigned __int128 mantissa = 0;
    for (int i = 0; i < whole; i++)
        mantissa = mantissa * d.base + digit(&d, i);
    drop_trailing_zeros(&d);
    return to_binary128(2 * mantissa + (d.count > whole), exponent - 1, signbit(rough));
}
