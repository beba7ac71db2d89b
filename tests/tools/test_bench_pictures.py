"""quern-bench's test of vision towers. Nothing here depends on how fast it runs."""

import statistics
from xml.etree import ElementTree

import pytest
from conftest import quern
from test_bench import FORMATS, parse, pick
from towers import TOWERS, Seeing


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder whose tiles have 64 pixels a side and 16 tokens, its text file and its tower's."""
    scratch = tmp_path_factory.mktemp("files")
    folder, text, tower = Seeing().save(scratch / "model"), scratch / "m.gguf", scratch / "mm.gguf"
    quern("convert", folder, "-o", text)
    quern("convert", folder, "-o", tower, "--mmproj", "--type", "f16")
    return folder, text, tower


def bench(*args, kind="json", **options):
    return parse(quern("bench", "-t", 1, "-r", 2, "-o", kind, *args, **options).stdout, kind)


def test_a_tower_alone(files):
    rows = bench("--mmproj", files[2], "--image-size", "50-100*2,200x40", "--image-tiles", "2,9")
    assert pick(rows, "image_width image_height n_tiles n_tokens") == [
        *[(side, side, n, 16 * n) for side in (50, 100) for n in (2, 5)],
        *[(200, 40, n, 16 * n) for n in (2, 3)],
    ]
    for row in rows:
        assert row["mmproj_type"] == "idefics3 F16" and row["first_token_ms"] is None
        speeds = [1e9 * row["n_tokens"] / ns for ns in row["samples_ns"]]
        assert row["avg_ts"] == pytest.approx(statistics.mean(speeds))
        assert row["tile_ms"] * row["n_tiles"] == pytest.approx(row["avg_ns"] / 1e6, rel=1e-3)


@pytest.mark.parametrize("kind", TOWERS)
def test_the_first_token_of_each_family(kind, tmp_path):
    (row,) = bench("-m", Seeing(kind).save(tmp_path), "--image-size", 96, "-ub", 8, "-b", 8)
    parts = row["cut_ms"], row["tile_ms"] * row["n_tiles"], row["prefill_ms"]
    assert min(parts) > 0 and row["first_token_ms"] == pytest.approx(sum(parts))
    assert row["cache_size"] > 0


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_has_the_rows_and_the_failures(files, kind):
    folder, text, tower = files
    rows = bench("-m", text, "-mm", f"{tower},{text},{folder}", kind=kind, status=1)
    tiles, error = ("tiles", "t/s") if kind == "md" else ("n_tiles", "error")
    assert int(rows[0][tiles]) == int(rows[2][tiles]) == 5
    assert "is not a vision file" in rows[1][error]


def test_the_ceiling_counts_every_product(files):
    (row,) = bench("--mmproj", files[2], "--image-tiles", 1, "--limits")
    patches, width, ffn = 64, 64, 160
    layer = 4 * width * width + 2 * width * ffn + 2 * patches * width
    macs = patches * (3 * 8 * 8 * width + 2 * layer) + 16 * 4 * width * 64
    assert row["macs_per_token"] == macs / 16
    assert row["ceiling_ts"] * row["macs_per_token"] < 2 * row["limit_f32_macs_per_second"]
    assert row["ceiling_share"] == pytest.approx(row["avg_ts"] / row["ceiling_ts"])


def test_a_plot_that_is_no_input(files, tmp_path):
    _, text, tower = files
    flags = ["-m", text, "--mmproj", tower, "--image-tiles", "1-3", "--plot"]
    bench(*flags, tmp_path / "plot.svg")
    words = " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert "Vision tower" in words and "first token" in words and "most tiles" in words
    assert b"is also an input" in quern("bench", *flags, tower, status=1).stderr


def test_what_is_refused(files):
    _, text, tower = files
    for flags in ["-p 8", "--baseline a", "--prompts a", "--image-tiles 0"] + [
        f"--image-size {size}" for size in ["0", "4x", "x4", "4x4x4", "1-2x4", "65536"]
    ]:
        assert quern("bench", "--mmproj", tower, *flags.split(), status=2).stdout == b""
    assert b"--mmproj" in quern("bench", "-m", text, "--image-size", 8, status=1).stderr
