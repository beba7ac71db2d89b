"""quern-ops, and through it every kernel of every instruction set that this machine has."""

import json

import pytest
from conftest import isas_present, quern

CACHE_TYPES = {"f32", "f16", "q8_0", "q4_0"}
WEIGHT_TYPES = set(
    "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq1_s iq1_m iq2_xxs iq2_xs "
    "iq2_s iq3_xxs iq3_s iq4_nl iq4_xs tq1_0 tq2_0 mxfp4 nvfp4 q1_0 q2_0".split()
)


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("threads", [1, 4])
def test_every_op_and_type_has_the_scalar_bits(threads):
    for isa in isas_present():
        results = lines(quern("ops", "--json", "--isa", isa, "-t", threads))
        assert all(r["ok"] and r["values"] for r in results)
        rounded = [r for r in results if "bf16-inputs" in r["case"]]
        assert {r["op"] for r in rounded} == {"linear", "experts"}
        # AVX512-BF16's dot product has bits of its own.
        assert all(isa == "avx512" and r in rounded for r in results if r["different"])
        covered = {r["op"]: {s["type"] for s in results if s["op"] == r["op"]} for r in results}
        assert covered == {
            "embed": WEIGHT_TYPES,
            "linear": WEIGHT_TYPES,
            "rope_store": CACHE_TYPES,
            "attend": CACHE_TYPES,
            "experts": WEIGHT_TYPES,
            "product": WEIGHT_TYPES,
            "transposed": WEIGHT_TYPES,
            **{op: {"f32"} for op in ("gemm", "causal", "causal_bwd", "slopes")},
            **{
                op: {"f32"} for op in "norm route gather clamp conv scan ssd delta wkv pool".split()
            },
        }


@pytest.mark.parametrize("op", ["rope_store", "attend", "causal", "causal_bwd"])
def test_attention_keeps_its_bits_when_many_threads_cut_it_finely(op):
    results = lines(quern("ops", "--json", "--op", op, "-t", 40))
    assert results and all(r["ok"] and not r["different"] for r in results)


def test_perf_gives_shares_of_the_limits():
    (result,) = lines(quern("ops", "--perf", "--json", "--op", "embed", "--type", "Q8_0"))
    assert result["bytes_per_second"] == pytest.approx(512 * 4096 * 4 / result["seconds"])
    assert result["memory_share"] > 0


def test_a_choice_that_matches_no_case_is_a_usage_error():
    done = quern("ops", "--op", "attend", "--type", "q4_K", status=2)
    assert b"no case matches" in done.stderr and not done.stdout


def test_an_absent_instruction_set_is_named():
    absent = "avx2" if isas_present() == ["neon"] else "neon"
    assert absent.encode() in quern("ops", "--isa", absent, status=1).stderr
