/* Floating-point numbers as text. A format is %, an optional precision, and one of aefgAEFG. */
#include "compat.h"

#include <fenv.h>
#include <langinfo.h>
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

#ifndef __x86_64__
ALIAS(strfromf128, strfroml);
#else

/* The exact digits of a number, as values, of which `point` come before the point. */
struct digits {
    unsigned char at[11600];
    int count, point, base;
};

static int digit(const struct digits *d, long i) { return i >= 0 && i < d->count ? d->at[i] : 0; }

/* Find the digits of mantissa * 2^exponent. For a negative one, 2^-n is 5^n / 10^n. */
static void to_decimal(struct digits *d, unsigned __int128 mantissa, int exponent)
{
    enum { LIMB = 1000000000 };
    uint32_t limbs[sizeof d->at / 9];
    int used = 0;
    for (; mantissa; mantissa /= LIMB)
        limbs[used++] = mantissa % LIMB;
    for (int left = abs(exponent); left;) {
        uint64_t factor = 1, carry = 0;
        for (; left && factor < LIMB / 5; left--)
            factor *= exponent < 0 ? 5 : 2;
        for (int i = 0; i < used; i++, carry /= LIMB)
            limbs[i] = (carry += limbs[i] * factor) % LIMB;
        if (carry)
            limbs[used++] = carry;
    }
    while (used--)
        for (uint32_t unit = LIMB / 10; unit; unit /= 10)
            if (d->count || limbs[used] >= unit)
                d->at[d->count++] = limbs[used] / unit % 10;
    d->point = d->count ? d->count + (exponent < 0 ? exponent : 0) : 1;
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
    int mode = fegetround(), excess = 2 * digit(d, kept) - d->base;
    bool is_nearer_up = excess > 0 || (!excess && (kept + 1 < d->count || digit(d, kept - 1) % 2));
    bool up = mode == FE_TONEAREST ? is_nearer_up : mode == (negative ? FE_DOWNWARD : FE_UPWARD);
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
    to_decimal(&d, mantissa, exponent - 112);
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

EXPORT int COMPAT(strfromf128)(char *text, size_t size, const char *format, __float128 x)
{
    unsigned __int128 bits, one = (unsigned __int128)1 << 112;
    memcpy(&bits, &x, sizeof bits);
    int exponent = bits >> 112 & 0x7fff;
    bool negative = bits >> 127;
    struct output out = {text, size, 0, letter_of(format) < 'a'};
    put(&out, negative ? "-" : "");
    if (exponent == 0x7fff)
        put(&out, bits % one ? "nan" : "inf");
    else
        put_finite(&out, letter_of(format) | 32, precision_of(format),
                   bits % one + (exponent ? one : 0), (exponent ?: 1) - 16383, negative);
    if (size)
        text[out.length < size ? out.length : size - 1] = 0;
    return out.length;
}
#endif
