/* Replacements for what an old glibc lacks. Each is exported under a prefix, so it serves only
   the binaries that a backport has pointed at it. They are compiled against glibc 2.17. */
#pragma once

#define EXPORT __attribute__((visibility("default")))
#define COMPAT(name) buildkit_compat_##name
