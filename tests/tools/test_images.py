"""Decoding and tiling pictures, against Pillow. tests/oracles has the models' processors."""

import io
import os
import re
import resource
import struct
import subprocess
import zlib

import image_probe as probe
import numpy as np
import picture_files as files
import pytest
from conftest import BUILD, SANITIZED
from image_probe import AREA, BICUBIC, BILINEAR, BUDGET, GRID, LANCZOS, SQUARE, Plan, Tiling
from picture_files import APP1, EOI, SOF0, SOF2, SOS, chunk, patched, png, png_head, segment
from pictures import ORIENTATION, draw, encode, noise
from PIL import Image, ImageOps

pytestmark = pytest.mark.skipif(
    "QN_HAVE_IMAGES 1" not in (BUILD / "config.h").read_text(), reason="built without images"
)

PICTURE = draw(53, 37)
JPEG, PNG, WEBP = (encode(PICTURE, kind) for kind in ["JPEG", "PNG", "WEBP"])
PROGRESSIVE = encode(PICTURE, "JPEG", progressive=True)


def pillows(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))


def check(cases):
    """Each case is a file, and its pixels or a pattern for its error."""
    cases = list(cases)
    answers = probe.decode([file for file, _ in cases])
    for i, ((_, expected), answer) in enumerate(zip(cases, answers, strict=True)):
        if isinstance(expected, str):
            assert isinstance(answer, str) and re.search(expected, answer), (i, answer)
        else:
            assert not isinstance(answer, str), (i, answer)
            assert np.array_equal(answer, expected), i


def check_as_pillow(some):
    check((file, pillows(file)) for file in some)


def exif_of(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif.tobytes()


def with_segments(jpeg, *segments):
    return jpeg[:2] + b"".join(segments) + jpeg[2:]


def scans_of(jpeg):
    return [found.start() for found in re.finditer(b"\xff\xda", jpeg)]


def test_every_kind_of_jpeg():
    check_as_pillow(
        encode(noise(*size, mode=mode), "JPEG", progressive=progressive, subsampling=subsampling)
        for size in [(1, 1), (17, 9), (64, 48)]
        for mode in ["L", "RGB", "CMYK"]
        for progressive in [False, True]
        for subsampling in [0, 1, 2]
    )
    check_as_pillow(files.odd_jpegs())


@pytest.mark.filterwarnings("ignore:Palette images")
def test_every_kind_of_png():
    cases = list(files.every_png())
    check((file, rgba[..., :3]) for file, rgba in cases)
    # Pillow clips 16-bit grey to white.
    check_as_pillow(file for file, _ in cases if file[24:26] != b"\x10\0")
    check_as_pillow([files.animation("PNG"), png(noise(1, 1), interlaced=True)])


def test_every_kind_of_webp():
    check_as_pillow(
        encode(noise(*size, mode=mode), "WEBP", lossless=lossless)
        for size in [(1, 1), (33, 21)]
        for mode in ["RGB", "RGBA"]
        for lossless in [False, True]
    )
    check_as_pillow(files.animation("WEBP", lossless=lossless) for lossless in [False, True])


def on(colour, rgba):
    return Image.alpha_composite(Image.new("RGBA", rgba.size, colour), rgba).convert("RGB")


def test_a_drawing_made_of_alpha_alone_stays_visible():
    for ink, backdrop in ("black", "white"), ("navy", "white"), ("white", "black"):
        drawing = Image.new("RGB", PICTURE.size, ink)
        drawing.putalpha(PICTURE.convert("L"))
        check([(encode(drawing), on(backdrop, drawing))])
    check_as_pillow([encode(Image.new("RGBA", (5, 5), (200, 0, 0, 100)))])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_picture(kind):
    check_as_pillow(encode(draw(131, 70), kind, orientation) for orientation in range(10))


def test_an_orientation_is_found_wherever_writers_put_it():
    turned, jpeg_turned = np.rot90(PICTURE, -1), np.rot90(pillows(JPEG), -1)
    exif, xmp = exif_of(6), b'<x tiff:Orientation="6"/>'
    as_long = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, ORIENTATION, 4, 1, 6, 0)
    in_jpeg = segment(APP1, b"http://ns.adobe.com/xap/1.0/\0<tiff:Orientation>6<")
    chunks = [
        chunk(b"eXIf", exif[6:]),
        chunk(b"eXIf", exif),
        files.raw_profile(exif),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0x\0" + zlib.compress(xmp)),
    ]
    check((png(PICTURE, **{place: one}), turned) for one in chunks for place in ["before", "after"])
    check(
        [
            (with_segments(JPEG, segment(APP1, as_long)), jpeg_turned),
            (with_segments(JPEG, in_jpeg), jpeg_turned),
            (with_segments(JPEG, in_jpeg, segment(APP1, exif_of(1))), pillows(JPEG)),
            (with_segments(JPEG, segment(APP1, exif), segment(APP1, exif_of(3))), jpeg_turned),
            (encode(PICTURE, "WEBP", lossless=True, xmp=xmp), turned),
        ]
    )


def test_a_jpeg_with_a_harmless_blemish_opens():
    for file in JPEG, PROGRESSIVE:
        first_scan = scans_of(file)[0]
        blemished = [
            file + b"trailer",
            file + encode(draw(9, 9), "JPEG", orientation=6),
            file[:-2],
            file[:-1],
            file[:-2] + b"stray bytes, a few" + EOI,
            file[:-2] + bytes(5000) + EOI,
            file[:first_scan] + b"junk" * 99 + file[first_scan:],
            patched(file, 0xE0, 5, b"\7"),  # JFIF's version
            with_segments(file, segment(APP1, b"Exif\0\0MM\0*\xff\xff\xff\xff"), segment(APP1)),
        ]
        check((one, pillows(file)) for one in blemished)
    samsungs = [patched(JPEG, SOS, 8, b"\0"), JPEG[:-2] + b"\xff\x68 more"]
    check((one, pillows(JPEG)) for one in samsungs)


def test_a_png_or_webp_with_a_harmless_blemish_opens():
    rows = b"".join(b"\0" + row.tobytes() for row in np.asarray(PICTURE))
    blemished = [
        PNG + b"trailer",
        PNG[:-12],
        png(
            PICTURE, before=chunk(b"iCCP", b"bad\0\0profile") + chunk(b"tEXt", b"a\0b")[:-1] + b"?"
        ),
        png(PICTURE, before=chunk(b"prVt", bytes(9 << 20)), after=chunk(b"eXIf", b"?")),
        png_head(*PICTURE.size) + chunk(b"IDAT", zlib.compress(rows + bytes(99))) + chunk(b"IEND"),
    ]
    check([(file, PICTURE) for file in blemished] + [(WEBP + b"trailer", pillows(WEBP))])


def test_a_file_cut_anywhere_says_so():
    # Past the signature, and short of the end marker.
    for file, start, end in (JPEG, 2, 2), (PROGRESSIVE, 2, 2), (PNG, 4, 12), (WEBP, 12, 0):
        check((file[:n], "cut short") for n in range(start, len(file) - end))


def test_a_damaged_file_says_so():
    large = [encode(noise(200, 200), "JPEG", progressive=p) for p in [False, True]]
    lossless = encode(PICTURE, "WEBP", lossless=True)
    scans = scans_of(PROGRESSIVE)
    damaged = [
        *(file[: len(file) // 2] + EOI for file in large),
        *(file[: len(file) // 2].ljust(len(file), b"\0") for file in [*large, PNG]),
        *(file[:3000] + file[6000:] for file in large),
        *(file[:3000] + bytes(9000) + file[3000:] for file in large),
        PROGRESSIVE[: scans[0]] + PROGRESSIVE[scans[1] :],
        patched(JPEG, SOF0, 1, bytes(2)),
        PNG[:100] + bytes([PNG[100] ^ 1]) + PNG[101:],
        png_head(53, 38) + PNG[33:],
        png_head(0, 37) + PNG[33:],
        lossless[:25] + b"\xff" * (len(lossless) - 25),
        WEBP[:23] + b"???" + WEBP[26:],
    ]
    check((file, "is damaged|is cut short") for file in damaged)
    check([(patched(JPEG, SOF0, 0, b"\x0c"), "not supported.*12")])


def test_other_formats_are_named():
    named = {kind: encode(PICTURE, kind) for kind in ["GIF", "BMP", "TIFF", "PDF"]} | {
        "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        "AVIF": b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf",
        "video": b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
        "SVG": b'\xef\xbb\xbf<?xml version="1.0"?>\n<svg width="1"/>',
        "HTML": b"\n<!DOCTYPE html><title>404</title><svg/>",
        "LFS": b"version https://git-lfs.github.com/spec/v1\n",
        "empty": b"",
        "^": b"the mill",
    }
    check((file, f"{name}.*not a JPEG, PNG or WebP") for name, file in named.items())


def test_a_picture_past_the_limits_is_refused_by_its_header():
    def claims(width, height):
        yield png_head(width, height) + PNG[33:]
        if max(width, height) < 1 << 14:
            yield patched(JPEG, SOF0, 1, struct.pack(">HH", height, width))
            yield patched(PROGRESSIVE, SOF2, 1, struct.pack(">HH", height, width))
            yield WEBP[:26] + struct.pack("<HH", width, height) + WEBP[30:]

    for size in (12000, 12000), (65537, 1), (2**31 - 1, 2**31 - 1):
        check((file, "{} x {} pixels, and the limit".format(*size)) for file in claims(*size))
    check((file, "is damaged") for file in claims(4000, 4000))
    check_as_pillow([encode(noise(65536, 1))])


def test_a_small_file_cannot_ask_for_much_work():
    # Scans of a flat picture's coefficients, one by one, are sound and nearly empty.
    flat = encode(Image.new("L", (8, 8), 128), "JPEG", progressive=True)
    scans = scans_of(flat)

    def in_scans(n):
        bands = [(k, 0x01) for k in range(1, 64)] + [(k, 0x10) for k in range(1, 64)]
        more = (segment(SOS, bytes([1, 1, 0, k, k, bits])) + b"\x7f" for k, bits in bands[: n - 1])
        return flat[: scans[1]] + b"".join(more) + EOI

    check([(in_scans(64), pillows(flat)), (in_scans(65), "more than 64 scans")])

    bomb = zlib.compress(bytes(4 << 20))
    texts = [b"Comment", b"XML:com.adobe.xmp", b"Raw profile type exif"]
    bombs = b"".join(chunk(b"zTXt", keyword + b"\0\0" + bomb) for keyword in texts) * 500
    endless = png_head(1, 1) + chunk(b"IDAT", zlib.compress(bytes(1 << 20), 0))
    check(
        [
            (png(PICTURE, before=bombs), PICTURE),
            (with_segments(JPEG, segment(APP1) * 1_000_000), pillows(JPEG)),
            (endless, "more data than pixels"),
        ]
    )


@pytest.mark.parametrize(
    "ours, theirs", [(BILINEAR, "BILINEAR"), (BICUBIC, "BICUBIC"), (LANCZOS, "LANCZOS")]
)
def test_resizing_along_one_axis_is_within_a_level_of_pillow(ours, theirs):
    sizes = [(n, 40) for n in [1, 2, 39, 40, 41, 97, 1000]]
    images = [noise(*size) for size in sizes + [size[::-1] for size in sizes]]
    tiles = probe.tiles(Tiling(SQUARE, ours, 40), [encode(image) for image in images])
    for image, (tile,) in zip(images, tiles, strict=True):
        expected = np.asarray(image.resize((40, 40), Image.Resampling[theirs]), int)
        assert abs(tile - expected).max() <= 1, image.size


def test_a_grids_tiles_are_cut_row_after_row_and_then_comes_the_whole():
    picture = noise(96, 64)
    (tiles,) = probe.tiles(Tiling(GRID, LANCZOS, 32, 96), [encode(picture)])
    squares = np.asarray(picture).reshape(2, 32, 3, 32, 3).swapaxes(1, 2).reshape(6, 32, 32, 3)
    (whole,) = probe.tiles(Tiling(GRID, LANCZOS, 32), [encode(picture)])
    assert np.array_equal(tiles, np.concatenate([squares, whole]))


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(SQUARE, BILINEAR, 150),
        Tiling(GRID, LANCZOS, 100, 230),
        Tiling(AREA, unit=32, min_pixels=20000, max_pixels=40000),
        Tiling(BUDGET, unit=48, max_pixels=20 * 48 * 48),
    ],
)
def test_tiles_do_not_depend_on_threads(tiling):
    some = [encode(noise(*size)) for size in [(1, 1), (5, 700), (333, 217)]]
    alone = probe.tiles(tiling, some)
    for threads in 1, 3, 7:
        for tiles, expected in zip(probe.tiles(tiling, some, threads), alone, strict=True):
            assert tiles.size and np.array_equal(tiles, expected)


def test_a_shape_or_a_setting_that_cannot_be_is_refused():
    qwen = Tiling(AREA, unit=32, min_pixels=1024, max_pixels=1 << 24)
    thin, too_thin = probe.plans(qwen, [(6400, 32), (6401, 32)])
    assert thin == Plan(6400, 32) and "over 200 times" in too_thin
    for tiling in [
        Tiling(SQUARE),
        Tiling(SQUARE, side=1 << 20),
        Tiling(GRID, side=2**31 - 1, longest_edge=2**31 - 1),
        Tiling(GRID, side=32, longest_edge=-1),
        Tiling(BUDGET, unit=48, max_pixels=100),
        qwen._replace(unit=0),
        qwen._replace(min_pixels=2**31 - 1),
    ]:
        assert "resize" in probe.plans(tiling, [(64, 48)])[0]


def run_tiles(tiling, file, **options):
    command = [BUILD / "tests/image-probe", "tiles", "0", *map(str, tiling)]
    request = b"%d\n%s" % (len(file), file)
    return subprocess.run(command, input=request, capture_output=True, check=True, **options).stdout


@pytest.mark.skipif(SANITIZED, reason="ASan has its own allocator")
def test_a_grid_is_never_whole_in_memory():
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (3 << 20, 3 << 20))

    made = run_tiles(Tiling(GRID, LANCZOS, 256, 2048), encode(draw(64, 64)), preexec_fn=limit)
    line, pixels = made.split(b"\n", 1)
    assert line == b"256 256 65 8 8" and len(pixels) == 65 * 256 * 256 * 3


@pytest.mark.skipif(SANITIZED, reason="ASan has its own allocator")
@pytest.mark.parametrize(
    "file",
    [
        encode(PICTURE, "JPEG", 6, progressive=True),
        png(PICTURE, after=files.raw_profile(exif_of(6))),
        encode(noise(9, 7, mode="RGBA"), "WEBP", 6),
    ],
    ids=["JPEG", "PNG", "WebP"],
)
def test_running_out_of_memory_says_so_and_leaks_nothing(file, tmp_path):
    log = tmp_path / "log"
    env = os.environ | {"LD_PRELOAD": str(BUILD / "tests/libfailing.so"), "FAILING_LOG": str(log)}

    def run(at):
        made = run_tiles(Tiling(GRID, LANCZOS, 8, 7), file, env=env | {"FAILING_AT": str(at)})
        *calls, (_, live, _) = map(str.split, log.read_text().splitlines())
        return made, int(live), calls

    expected, expected_live, calls = run(0)
    assert len(calls) > 20 and b"error" not in expected
    for at in [number for kind, number, _ in calls if kind == "memory"]:
        made, live, _ = run(at)
        assert made == expected or made.endswith(b"error out of memory\n"), at
        assert live <= expected_live, at
