"""Calibration's products in fixed point."""

import calibrating
from calibrating import Bench, gentle
from conftest import quern


def test_f16_weights_calibrate_as_well_as_floats_on_any_threads(tmp_path):
    calibrating.need_openblas()
    bench = Bench(tmp_path, gentle())
    f16 = bench.plain(tmp_path / "f16.gguf", "F16")
    f32 = tmp_path / "widened.gguf"
    quern("quantize", "-t", 1, f16, f32, "F32")
    rounded, exact = tmp_path / "rounded.gguf", tmp_path / "exact.gguf"
    made = bench.make(rounded, "Q4_0", model=f16)
    assert made == bench.make(tmp_path / "again.gguf", "Q4_0", model=f16, threads=3)
    bench.make(exact, "Q4_0", model=f32)
    ours, floats = bench.divergences(rounded, exact)
    assert ours < 1.15 * floats
