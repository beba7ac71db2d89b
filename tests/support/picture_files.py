"""Kinds of picture file that Pillow reads but does not write."""

import struct
import zlib

import numpy as np
from pictures import draw, encode, noise

# PNG's colour types, with their channels and depths.
COLOUR_TYPES = {
    0: (1, [1, 2, 4, 8, 16]),
    2: (3, [8, 16]),
    3: (1, [1, 2, 4, 8]),
    4: (2, [8, 16]),
    6: (4, [8, 16]),
}
# The first column and row of each pass of interlacing, and the steps between them.
ADAM7 = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]
SOF0, SOF2, SOS, APP1, APP14 = 0xC0, 0xC2, 0xDA, 0xE1, 0xEE
EOI = b"\xff\xd9"


def chunk(name, data=b""):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png_head(width, height, depth=8, colour=2, interlaced=False):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header)


def png(values, depth=8, colour=2, interlaced=False, before=b"", after=b""):
    """`values` has rows, columns and channels. `before` and `after` are chunks around them."""
    data = b""
    for x, y, dx, dy in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        for row in np.asarray(values, int)[y::dy, x::dx]:
            bits = row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1
            data += b"\0" + np.packbits(bits).tobytes() if row.size else b""
    head = png_head(*np.shape(values)[1::-1], depth, colour, interlaced)
    return head + before + chunk(b"IDAT", zlib.compress(data)) + after + chunk(b"IEND")


def every_png():
    """Files of each colour type and depth, with their pixels as RGBA."""
    rng = np.random.default_rng(0)
    for colour, (channels, depths) in COLOUR_TYPES.items():
        for depth, interlaced in ((d, i) for d in depths for i in (False, True)):
            values = rng.integers(0, 1 << depth, (11, 13, channels))
            levels = values >> 8 if depth == 16 else values * 255 // ((1 << depth) - 1)
            chunks = chunk(b"gAMA", struct.pack(">I", 100000))
            if colour == 3:
                palette = rng.integers(0, 256, (1 << depth, 4), np.uint8)
                chunks += chunk(b"PLTE", palette[:, :3].tobytes())
                chunks += chunk(b"tRNS", palette[:, 3].tobytes())
                levels = palette[values[..., 0]]
            elif channels % 2:
                chunks += chunk(b"tRNS", values[0, 0].astype(">u2").tobytes())
                levels = np.dstack([levels, 255 * (values != values[0, 0]).any(axis=2)])
            rgba = levels[..., [0, 0, 0, 1]] if levels.shape[2] == 2 else levels
            yield png(values, depth, colour, interlaced, chunks), rgba.astype(np.uint8)


def raw_profile(exif):
    """A chunk with EXIF as ImageMagick has long written it."""
    text = f"\nexif\n{len(exif):8}\n{exif.hex(chr(10), -36)}\n".encode()
    return chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(text))


def segment(marker, data=b""):
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data


def patched(jpeg, marker, offset, data):
    """With other bytes in the first such segment, whose length field is not counted."""
    start = jpeg.index(bytes([0xFF, marker])) + 4 + offset
    return jpeg[:start] + data + jpeg[start + len(data) :]


def odd_jpegs():
    """Made by relabelling: YCCK, CMYK without Adobe's marker, 4:4:0, 4:1:1 and its transpose."""
    for progressive in False, True:
        cmyk = encode(noise(21, 17, mode="CMYK"), "JPEG", progressive=progressive)
        yield patched(cmyk, APP14, 11, b"\2")
        yield patched(cmyk, APP14, 0, b"Other")
    for subsampling, factors in (1, b"\x12"), (2, b"\x41"), (2, b"\x14"):
        yield patched(encode(draw(64, 64), "JPEG", subsampling=subsampling), SOF0, 7, factors)


def animation(kind, **options):
    """Its first frame has a transparent border, which a WebP file leaves out."""
    frames = [noise(20, 14, seed, "RGBA").crop((-6, -4, 30, 20)) for seed in range(3)]
    return encode(frames[0], kind, save_all=True, append_images=frames[1:], **options)


def samples():
    """Small files of all kinds."""
    picture = draw(24, 17)
    yield from (file for file, _ in every_png())
    yield from odd_jpegs()
    for kind in "JPEG", "PNG", "WEBP":
        yield encode(picture, kind, orientation=6)
        yield encode(picture.convert("L"), kind, progressive=True, lossless=True)
    yield encode(noise(9, 9, mode="RGBA"), "WEBP")
    yield animation("WEBP")
    xmp = chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0tiff:Orientation="3"')
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x112, 4, 1, 8, 0)
    yield png(picture, before=xmp, after=raw_profile(exif))
