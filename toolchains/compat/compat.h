/* Replacements for what an old glibc lacks. Each is exported under a prefix, so it serves only
   the binaries that a backport has pointed at it. They are compiled against glibc 2.17, and must
   work on every later one too. */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))
#define COMPAT(name) buildkit_compat_##name
#define ALIAS(name, other) \
    EXPORT extern __typeof__(COMPAT(other)) COMPAT(name) \
        __attribute__((alias("buildkit_compat_" #other)))

#ifdef __x86_64__
#define PER_ARCH(x86_64, aarch64) x86_64
#else
#define PER_ARCH(x86_64, aarch64) aarch64
#endif

/* Set errno, and return the -1 that goes with it. */
static inline int fail(int error)
{
    errno = error;
    return -1;
}

/* Return the running glibc's own symbol, or NULL if it has none. */
static inline void *from_glibc(const char *name, const char *version)
{
    void *found = dlvsym(RTLD_DEFAULT, name, version);
    dlerror();
    return found;
}
