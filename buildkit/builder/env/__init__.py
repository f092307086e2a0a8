"""What a project needs beyond C and C++: Rust, Fortran and other people's libraries."""
