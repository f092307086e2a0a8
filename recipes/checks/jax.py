"""Compile a gradient with XLA, for the CPU."""

import jax
import numpy as np

jax.config.update("jax_platforms", "cpu")
gradient = jax.jit(jax.grad(lambda matrix: (matrix @ matrix).sum()))
assert gradient(np.array([[1, 2], [3, 4]], dtype=np.float32)).tolist() == [[7, 11], [9, 13]]
