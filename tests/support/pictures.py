"""Seeded pictures for tests, and the files that hold them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

# Widths and heights: tiny, square, odd, wide, tall, and those of screens and cameras.
SHAPES = [
    (1, 1),
    (64, 64),
    (333, 517),
    (512, 512),
    (640, 480),
    (1000, 90),
    (37, 700),
    (1280, 720),
    (1080, 1920),
    (3000, 2000),
]
ORIENTATION = 0x0112  # EXIF's tag


def draw(width, height, seed=0):
    """A gradient with shapes and a word on it, so that no two corners or seeds are alike."""
    rng = np.random.default_rng([seed, width, height])
    corners = Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8))
    picture = corners.resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    for shape in [pen.ellipse, pen.rectangle, pen.line] * 2:
        box = np.sort(rng.integers(0, [width, height], (2, 2)), axis=0)
        shape(box.ravel().tolist(), fill=tuple(rng.integers(0, 256, 3).tolist()))
    pen.text((width // 8, height // 8), f"mill {seed}", fill="black")
    return picture


def noise(width, height, seed=0, mode="RGB"):
    """Random bytes in a mode such as L, RGBA or CMYK: the hardest case for a filter."""
    size = width * height * Image.getmodebands(mode)
    return Image.frombytes(mode, (width, height), np.random.default_rng(seed).bytes(size))


def encode(picture, kind="PNG", orientation=None, **options):
    """The bytes of a PNG, JPEG or WEBP file. The options are those of Pillow's `save`."""
    if orientation is not None:
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        options["exif"] = exif.tobytes()
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def save(path, width, height, seed=0, **options):
    """Draws a picture into a file of the kind that its suffix names, and returns the path."""
    kind = Image.registered_extensions()[path.suffix]
    path.write_bytes(encode(draw(width, height, seed), kind, **options))
    return path


def data_uri(file):
    kind = Image.open(io.BytesIO(file)).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"
