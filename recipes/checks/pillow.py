"""Send an image through the PNG and JPEG codecs, where the build has them, and resize it."""

import io

from PIL import Image, features

image = Image.new("L", (16, 16), 200)
for codec, kind in (("zlib", "PNG"), ("jpg", "JPEG")):
    if features.check_codec(codec):
        image.save(packed := io.BytesIO(), kind)
        image = Image.open(packed)
assert abs(image.resize((4, 4)).getpixel((1, 1)) - 200) <= 1
