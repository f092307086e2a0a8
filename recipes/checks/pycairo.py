"""Draw, and send the picture through the PNG codec."""

import io

import cairo

surface = cairo.ImageSurface(cairo.FORMAT_ARGB32, 4, 1)
context = cairo.Context(surface)
context.set_source_rgb(1, 0, 0)
context.rectangle(0, 0, 2, 1)
context.fill()
surface.write_to_png(png := io.BytesIO())
png.seek(0)
pixels = cairo.ImageSurface.create_from_png(png).get_data().cast("I")
assert list(pixels) == [0xFFFF0000, 0xFFFF0000, 0, 0]
