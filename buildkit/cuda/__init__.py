"""What buildkit knows of CUDA: its releases, its libraries and the GPUs."""
