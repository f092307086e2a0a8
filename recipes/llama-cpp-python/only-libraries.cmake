# The bindings force llama.cpp's helpers for command-line tools on, and never load them.
set(LLAMA_BUILD_COMMON OFF)
