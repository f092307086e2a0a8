"""Solve dense and sparse systems, and evaluate a special function."""

import numpy as np
from scipy import linalg, sparse, special
from scipy.sparse.linalg import spsolve

matrix = np.array([[3.0, 1.0], [1.0, 2.0]])
assert np.allclose(linalg.solve(matrix, [9.0, 8.0]), [2, 3])
assert np.allclose(spsolve(sparse.csc_matrix(matrix), np.array([9.0, 8.0])), [2, 3])
assert np.isclose(special.gamma(5), 24)
