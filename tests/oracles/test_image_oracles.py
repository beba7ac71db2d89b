"""Sizes and pixels of tiles, against the image processors of transformers."""

import io
import types

import image_probe as probe
import numpy as np
import pictures
import pytest
from conftest import FULL, need_module
from image_probe import AREA, BILINEAR, BUDGET, GRID, LANCZOS, SQUARE, Plan, Tiling
from PIL import Image

RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}


@pytest.fixture(scope="module")
def transformers():
    need_module("torchvision")
    return need_module("transformers")


def source_of(family):
    return need_module(f"transformers.models.{family}.image_processing_{family}")


def many_sizes():
    """Every small one, ones of all scales and shapes, and ones that round on a knife's edge."""
    rng = np.random.default_rng(0)
    sizes = [(w, h) for w in range(1, 25) for h in range(1, 25)]
    sizes += (
        np.exp(rng.uniform(0, np.log(11000), (30000 if FULL else 2000, 2))).astype(int).tolist()
    )
    sizes += (16 * rng.integers(1, 300, (1000, 2))).tolist()
    sizes += [(n, n) for n in range(25, 5000, 13)]
    strips = [(1, 5000), (1, 200), (1, 201), (3, 600), (3, 601), (2, 65536), (1, 280), (1, 281)]
    return sizes + strips + [size[::-1] for size in strips] + pictures.SHAPES


def check_plans(tiling, reference):
    sizes = many_sizes()
    for size, plan in zip(sizes, probe.plans(tiling, sizes), strict=True):
        try:
            expected = reference(*size)
        except ValueError:
            assert isinstance(plan, str), size
        else:
            assert plan == expected, size


@pytest.mark.parametrize(
    "family, side, longest",
    [("idefics3", 512, 2048), ("smolvlm", 384, 1536), ("idefics3", 364, 5000), ("smolvlm", 32, 33)],
)
def test_grids_are_the_processors(transformers, family, side, longest):
    source = source_of(family)
    (processor,) = [v for k, v in vars(source).items() if k.endswith("ImageProcessor")]
    sizing = types.SimpleNamespace(resize=lambda image, size, resample: size)

    def reference(width, height):
        first = source.get_resize_output_image_size(np.broadcast_to(0, (height, width)), longest)
        image = types.SimpleNamespace(size=lambda: first)
        grid = processor.resize_for_vision_encoder(sizing, image, side)
        rows, columns = grid.height // side, grid.width // side
        split = rows * columns > 1
        return Plan(side, side, rows * columns + 1, rows, columns) if split else Plan(side, side)

    check_plans(Tiling(GRID, side=side, longest_edge=longest), reference)


@pytest.mark.parametrize(
    "unit, least, most", [(32, 1 << 16, 1 << 24), (28, 3136, 1003520), (32, 1024, 4096)]
)
def test_areas_are_the_processors(transformers, unit, least, most):
    resize = source_of("qwen2_vl").smart_resize
    tiling = Tiling(AREA, unit=unit, min_pixels=least, max_pixels=most)
    check_plans(tiling, lambda w, h: Plan(*resize(h, w, unit, least, most)[::-1]))


@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
@pytest.mark.parametrize("rows", [70, 280, 1120])
def test_budgets_are_the_processors(transformers, family, rows):
    resize = source_of(family).get_aspect_ratio_preserving_size
    tiling = Tiling(BUDGET, unit=48, max_pixels=rows * 48 * 48)
    check_plans(tiling, lambda w, h: Plan(*resize(h, w, 16, rows * 9, 3)[::-1]))


def check_pixels(tiling, reference, sizes=None):
    """`reference` gives a picture's tiles, with channels last."""
    rng = np.random.default_rng(1)
    if not sizes:
        sizes = [(1, 1), (2, 3), (64, 64), (128, 96), (1500, 9), (11, 2100), (900, 700)]
        sizes += rng.integers(3, 400, (100 if FULL else 8, 2)).tolist()
    images = [make(*size) for size in sizes for make in (pictures.noise, pictures.draw)]
    files = [pictures.encode(image, compress_level=0) for image in images]
    for image, tiles in zip(images, probe.tiles(tiling, files, threads=2), strict=True):
        assert np.array_equal(tiles, reference(image)), image.size


def tiles_of(processor):
    def reference(image):
        values = processor(images=[image], **RAW)["pixel_values"]
        return values.reshape(-1, *values.shape[-3:]).permute(0, 2, 3, 1).numpy()

    return reference


@pytest.mark.parametrize(
    "name, side, longest, splitting, sizes",
    [
        ("Idefics3", 32, 128, True, None),
        ("Idefics3", 32, 128, False, None),
        ("SmolVLM", 48, 101, True, None),
        ("SmolVLM", 64, 50, True, None),
        ("Idefics3", 364, 5000, True, [(1, 5000), (700, 30)]),
        ("Idefics3", 512, 2048, True, [(640, 480)]),
    ],
)
def test_grid_tiles_are_the_processors(transformers, name, side, longest, splitting, sizes):
    processor = getattr(transformers, f"{name}ImageProcessor")(
        size={"longest_edge": longest},
        max_image_size={"longest_edge": side},
        do_image_splitting=splitting,
    )
    tiling = Tiling(GRID, LANCZOS, side, longest, int(not splitting))
    check_pixels(tiling, tiles_of(processor), sizes)


@pytest.mark.parametrize("side, sizes", [(56, None), (896, [(1, 5000), (1280, 720)])])
def test_squares_are_the_processors(transformers, side, sizes):
    processor = transformers.Gemma3ImageProcessor(size={"height": side, "width": side})
    check_pixels(Tiling(SQUARE, BILINEAR, side), tiles_of(processor), sizes)


def test_qwens_pixels_are_the_processors(transformers):
    size = {"shortest_edge": 4096, "longest_edge": 1 << 16}
    processor = transformers.Qwen2VLImageProcessor(size=size, patch_size=16)

    def reference(image):
        made = processor(images=[image], **RAW)
        _, rows, columns = made["image_grid_thw"][0].tolist()
        patches = made["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)
        return patches.permute(5, 0, 2, 6, 1, 3, 7, 4)[0].reshape(1, rows * 16, columns * 16, 3)

    check_pixels(Tiling(AREA, unit=32, min_pixels=4096, max_pixels=1 << 16), reference)


@pytest.mark.parametrize("name, patch", [("Gemma4", 16), ("Gemma4Unified", 48)])
def test_gemma_4s_pixels_are_the_processors(transformers, name, patch):
    processor = getattr(transformers, f"{name}ImageProcessor")(max_soft_tokens=70)

    def reference(image):
        made = processor(images=[image], **RAW)
        columns, rows = (made["image_position_ids"][0].max(dim=0).values + 1).tolist()
        patches = made["pixel_values"][0, : rows * columns].reshape(rows, columns, patch, patch, 3)
        return patches.permute(0, 2, 1, 3, 4).reshape(1, rows * patch, columns * patch, 3)

    check_pixels(Tiling(BUDGET, unit=48, max_pixels=70 * 48 * 48), reference)


def test_files_give_what_load_image_does(transformers):
    modes = {"JPEG": ["L", "RGB", "CMYK"], "PNG": ["L", "LA", "RGBA"], "WEBP": ["RGB", "RGBA"]}
    files = [
        pictures.encode(pictures.noise(45, 31, mode=mode), kind, orientation)
        for kind in modes
        for mode in modes[kind]
        for orientation in range(1, 9)
    ]
    for file, pixels in zip(files, probe.decode(files), strict=True):
        expected = transformers.image_utils.load_image(Image.open(io.BytesIO(file)))
        assert np.array_equal(pixels, expected)
