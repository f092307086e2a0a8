"""Run programs and tests on the target's libc, and within its limits."""
