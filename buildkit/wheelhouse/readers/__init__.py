"""Read an application's requirements from the files of pip, uv, Poetry and conda."""
