import mapbox_earcut
import numpy as np

# A square with a square hole.
outer, hole = [(0, 0), (10, 0), (10, 10), (0, 10)], [(2, 2), (2, 6), (6, 6), (6, 2)]
points = np.array(outer + hole, dtype=np.float64)
corners = points[mapbox_earcut.triangulate_float64(points, np.array([4, 8], np.uint32))]
triangles = corners.reshape(-1, 3, 2)
areas = np.abs(np.linalg.det(triangles[:, 1:] - triangles[:, :1])) / 2
assert len(areas) == 8
assert np.isclose(areas.sum(), 100 - 16)
