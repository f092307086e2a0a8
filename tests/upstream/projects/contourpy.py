import contourpy
import numpy as np

x, y = np.meshgrid(*[np.linspace(-2, 2, 201)] * 2)
for algorithm in ("serial", "threaded"):
    generator = contourpy.contour_generator(x, y, np.hypot(x, y), name=algorithm)
    (circle,) = generator.lines(1.0)
    assert np.allclose(np.hypot(*circle.T), 1, atol=1e-3)
    assert abs(np.hypot(*np.diff(circle, axis=0).T).sum() - 2 * np.pi) < 1e-2
