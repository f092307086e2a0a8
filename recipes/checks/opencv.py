"""Shrink an image, and send it through the PNG codec."""

import cv2
import numpy as np

image = np.array([[0, 20, 100, 100], [20, 40, 100, 100]], dtype=np.uint8)
assert cv2.resize(image, (2, 1), interpolation=cv2.INTER_AREA).tolist() == [[20, 100]]
_, packed = cv2.imencode(".png", image)
assert cv2.imdecode(packed, cv2.IMREAD_GRAYSCALE).tolist() == image.tolist()
