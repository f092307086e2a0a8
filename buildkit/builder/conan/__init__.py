"""C and C++ dependencies, built by Conan."""
