"""Get the compilers, sysroot and Python for a profile, and point build tools at them."""
