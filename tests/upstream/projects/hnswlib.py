import hnswlib
import numpy as np

points = np.random.default_rng(0).normal(size=(3000, 32)).astype("float32")
index = hnswlib.Index("l2", 32)
index.init_index(len(points))
index.add_items(points, num_threads=2)
index.set_ef(200)
found, distances = index.knn_query(points[:50], k=5)
exact = ((points[:50, None] - points[None]) ** 2).sum(axis=2)
assert np.mean(found == exact.argsort()[:, :5]) > 0.95
assert np.allclose(distances, np.take_along_axis(exact, found.astype(int), 1), atol=1e-3)
