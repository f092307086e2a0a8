"""Find nearest neighbours, with enough queries to go through BLAS."""

import faiss
import numpy as np

points = np.eye(32, dtype=np.float32)
index = faiss.IndexFlatL2(32)
index.add(points)
distances, neighbours = index.search(2 * points, 1)
assert neighbours.ravel().tolist() == list(range(32))
assert np.allclose(distances, 1)
