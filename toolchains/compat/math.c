/* Mathematical functions, and the helpers that a newer libgcc_s has. */
#include "compat.h"

#include <complex.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

/* Export the compiler's own copy of a helper, which is linked in from libgcc.a. */
#define FROM_LIBGCC(name) \
    __asm__(".pushsection .text\n.balign 4\n.globl buildkit_compat_" #name "\n" \
            ".type buildkit_compat_" #name ", %function\nbuildkit_compat_" #name ":\n" \
            PER_ARCH("jmp ", "b ") #name "\n.popsection")

FROM_LIBGCC(__divmodti4);
FROM_LIBGCC(__truncsfbf2);
FROM_LIBGCC(__truncdfbf2);
#ifdef __x86_64__
FROM_LIBGCC(__extendhfsf2);
FROM_LIBGCC(__extendhfdf2);
FROM_LIBGCC(__truncsfhf2);
FROM_LIBGCC(__truncdfhf2);
#endif

/* libm's signgam. The old lgamma writes to any variable of that name, even a program's own. */
static int *sign_of_gamma;

__attribute__((constructor)) static void find_signgam(void)
{
    static int unread;
    sign_of_gamma = from_glibc("signgam", PER_ARCH("GLIBC_2.2.5", "GLIBC_2.17")) ?: &unread;
}

EXPORT float COMPAT(lgammaf)(float x) { return lgammaf_r(x, sign_of_gamma); }
EXPORT double COMPAT(lgamma)(double x) { return lgamma_r(x, sign_of_gamma); }
EXPORT long double COMPAT(lgammal)(long double x) { return lgammal_r(x, sign_of_gamma); }

/* Each step is exact, so the rounding mode does not matter. */
EXPORT double COMPAT(roundeven)(double x)
{
    if (!isfinite(x))
        return x + x;
    double whole = trunc(x), rest = fabs(x - whole);
    return rest > 0.5 || (rest == 0.5 && fmod(whole, 2)) ? whole + copysign(1, x) : whole;
}

EXPORT float COMPAT(roundevenf)(float x) { return COMPAT(roundeven)(x); }

EXPORT int COMPAT(__issignaling)(double x)
{
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits << 1 > 0xffeULL << 52 && !(bits >> 51 & 1);
}

EXPORT int COMPAT(__issignalingf)(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits << 1 > 0xffU << 24 && !(bits >> 22 & 1);
}

/* The inverse trigonometric functions of complex numbers. Before 2.18 they lose most digits near
   0 and 1, and give some zeros the wrong sign. These use the formulas of W. Kahan's "Branch Cuts
   for Complex Elementary Functions", in long double for every type. */

typedef long double real;
typedef long double complex number;
#define NUMBER(x, y) __builtin_complex((real)(x), (real)(y))
#define X __real__
#define Y __imag__

/* Return whether 1 is nothing beside this number, whose square might overflow. */
static int is_huge(real x, real y)
{
    return isgreater(fabsl(x), 0x1p128L) || isgreater(fabsl(y), 0x1p128L);
}

static real half_modulus(real x, real y) { return hypotl(x / 2, y / 2); }

/* Store the real parts of asin and acos, and return the size of their imaginary part. */
static real asin_and_acos(real x, real y, real *asin, real *acos)
{
    y = fabsl(y);
    if (is_huge(x, y) || isnan(x) || isnan(y)) {
        int before = errno; /* atan2l would report an underflow. */
        *asin = x == 0 ? x : atan2l(x, y);
        *acos = x == 0 ? M_PI_2l : atan2l(y, x);
        errno = before;
        return logl(half_modulus(x, y)) + 2 * M_LN2l;
    }
    number below = csqrtl(NUMBER(1 - x, y)), above = csqrtl(NUMBER(1 + x, y));
    *asin = atan2l(x, X below * X above + Y below * Y above);
    *acos = 2 * atan2l(X below, X above);
    return asinhl(X below * Y above + Y below * X above);
}

static number of_casin(number z)
{
    real asin, acos, size = asin_and_acos(X z, Y z, &asin, &acos);
    return NUMBER(asin, copysignl(size, Y z));
}

static number of_cacos(number z)
{
    real asin, acos, size = asin_and_acos(X z, Y z, &asin, &acos);
    return NUMBER(acos, -copysignl(size, Y z));
}

static number of_cacosh(number z)
{
    number angle = of_cacos(z);
    return NUMBER(fabsl(Y angle), isnan(Y z) ? X angle : copysignl(X angle, Y z));
}

static number of_catanh(number z)
{
    real x = fabsl(X z), y = fabsl(Y z), size, angle;
    if (isinf(x) || isinf(y) || (x == 0 && isnan(y))) {
        size = 0;
        angle = isnan(y) ? y : M_PI_2l;
    } else if (isnan(x) || isnan(y)) {
        size = angle = x + y;
    } else if (is_huge(x, y)) {
        size = x / half_modulus(x, y) / 4 / half_modulus(x, y);
        angle = M_PI_2l;
    } else if (x == 1 && y < 0x1p-128L) {
        size = (M_LN2l - logl(y)) / 2;
        angle = y == 0 ? 0 : M_PI_4l;
    } else {
        real y_squared = y < 0x1p-256L ? 0 : y * y; /* It would only underflow. */
        size = log1pl(4 * x / ((1 - x) * (1 - x) + y_squared)) / 4;
        angle = atan2l(2 * y, (1 - x) * (1 + x) - y_squared) / 2;
    }
    return NUMBER(copysignl(size, X z), copysignl(angle, Y z));
}

static number swapped(number z) { return NUMBER(Y z, X z); }
static number of_casinh(number z) { return swapped(of_casin(swapped(z))); }
static number of_catan(number z) { return swapped(of_catanh(swapped(z))); }

#define FOR_EACH_TYPE(name) \
    EXPORT float complex COMPAT(name##f)(float complex z) { return of_##name(z); } \
    EXPORT double complex COMPAT(name)(double complex z) { return of_##name(z); } \
    EXPORT number COMPAT(name##l)(number z) { return of_##name(z); }

FOR_EACH_TYPE(casin)
FOR_EACH_TYPE(casinh)
FOR_EACH_TYPE(cacos)
FOR_EACH_TYPE(cacosh)
FOR_EACH_TYPE(catan)
FOR_EACH_TYPE(catanh)
