import math
import random
import tempfile

from annoy import AnnoyIndex

random.seed(0)
points = [[random.gauss(0, 1) for _ in range(16)] for _ in range(2000)]
index, loaded = AnnoyIndex(16, "euclidean"), AnnoyIndex(16, "euclidean")
for number, point in enumerate(points):
    index.add_item(number, point)
index.build(20, n_jobs=2)
with tempfile.NamedTemporaryFile() as file:
    index.save(file.name)
    loaded.load(file.name)
for query in points[:20]:
    distances = [math.dist(point, query) for point in points]
    exact = sorted(range(len(points)), key=distances.__getitem__)[:5]
    assert loaded.get_nns_by_vector(query, 5, search_k=40_000) == exact
