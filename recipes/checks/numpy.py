"""Multiply through BLAS, solve through LAPACK, transform and sort."""

import numpy as np

matrix = np.arange(4096.0).reshape(64, 64) % 7 + 300 * np.eye(64)
assert np.allclose((matrix @ matrix)[3, 5], sum(matrix[3] * matrix[:, 5]))
assert np.allclose(np.linalg.solve(matrix, matrix.sum(axis=1)), 1)
assert np.allclose(np.fft.fft([0, 1, 0, 0]), [1, -1j, -1, 1j])
assert np.sort(np.array([3, 1, 2])).tolist() == [1, 2, 3]
