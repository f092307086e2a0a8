"""Tables of CUDA's releases, libraries and GPUs, and the functions that look things up in them."""
