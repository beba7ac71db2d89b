"""The loss of a model under an adapter, and its gradients."""

import functools
import os

import gguf_file
import numpy as np
import pytest
from checkpoint import Checkpoint
from conftest import BUILD, SANITIZED, isas_present, quern
from gradients import Gradients, Text, probe, relative_error, texts, write_adapter
from test_failing import chosen
from test_lora import logits

BATCH = texts(37, 1, 18)
TRAINED = [
    *["llama", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"],
    *["qwen3_next", "gemma2", "gemma3_text", "gemma4_text", "phi3", "gpt2", "gpt_oss"],
    *["granite", "granitemoe", "smollm3"],
]
EVERY_OP = ["qwen3_next", "gemma4_text", "gpt_oss", "gpt2"]


class Adapted:
    """A model's file, and an adapter of it in which neither half is zero."""

    def __init__(self, folder, kind):
        self.folder, self.model = Checkpoint(kind).save(folder), folder / "model.gguf"
        quern("convert", folder, "-o", self.model)
        keys, tensors = gguf_file.read(self.model)
        self.family = keys["general.architecture"][1].decode()
        names = {tensor.name.split(".")[-2] for tensor in tensors}
        further = names & {"token_embd", "output", "ffn_gate_inp", "ffn_gate_inp_shexp"}
        new = Gradients(self.model, texts(1), targets=",".join(["all", *further]), runs=0)
        rng = np.random.default_rng(0)
        self.values = {name: rng.uniform(-0.1, 0.1, x.shape) for name, x in new.values.items()}
        self.adapter = write_adapter(folder / "adapter.gguf", self.family, self.values)

    def run(self, batch=BATCH, **settings):
        return Gradients(self.model, batch, **{"start": self.adapter} | settings)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    return functools.cache(lambda kind: Adapted(tmp_path_factory.mktemp(kind), kind))


def flat(arrays):
    return np.concatenate([x.ravel() for x in arrays.values()])


@pytest.mark.parametrize("kind", TRAINED)
def test_the_loss_is_that_of_inference(adapted, kind, tmp_path):
    m, (text,) = adapted(kind), texts(40)
    z = logits(m.model, tmp_path, "--lora", m.adapter, tokens=text.tokens).astype(float)
    losses = np.log(np.exp(z).sum(-1)) - z[np.arange(len(z)), text.targets]
    ours = m.run([text])
    assert ours.loss == ours.loss_alone
    assert ours.loss == pytest.approx(losses[np.array(text.targets) >= 0].sum(), rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "gemma2", "gpt2"])
@pytest.mark.parametrize("part", ["blk.0.", "blk.1.", "token_embd"])
def test_the_loss_changes_as_its_gradient_says(adapted, kind, part, tmp_path):
    m, step = adapted(kind), 2e-3
    slopes = {name: x * (part in name) for name, x in m.run().gradients.items()}
    length = np.linalg.norm(flat(slopes))

    def loss(distance):
        values = {name: x + slopes[name] * (distance / length) for name, x in m.values.items()}
        path = write_adapter(tmp_path / "moved.gguf", m.family, values)
        return m.run(start=path, runs=0).loss_alone

    assert (loss(step) - loss(-step)) / (2 * step) == pytest.approx(length, rel=5e-3)


@pytest.mark.parametrize("kind", EVERY_OP)
def test_the_bits_depend_on_no_setting(adapted, kind):
    m = adapted(kind)
    expected = m.run(isa="scalar").bytes
    for settings in [
        *({"isa": isa} for isa in isas_present()),
        {"threads": 2, "room": 1},
        {"threads": 3, "max_rows": 300},
        {"room": 700_000},
    ]:
        assert m.run(**settings).bytes == expected, settings


@pytest.mark.parametrize("kind", EVERY_OP)
def test_packed_texts_do_not_see_each_other(adapted, kind):
    m = adapted(kind)
    together, apart = m.run(), [m.run([text]) for text in BATCH]
    assert together.loss == pytest.approx(sum(one.loss for one in apart), rel=1e-6)
    for name, ours in together.gradients.items():
        assert relative_error(ours, sum(one.gradients[name] for one in apart)) < 1e-8, name


@pytest.mark.parametrize(
    "kind, weight",
    [
        ("qwen3_next", "blk.0.ssm_ba"),
        ("qwen3_next", "blk.0.ffn_gate_inp"),
        ("qwen3_next", "blk.0.ffn_gate_inp_shexp"),
        ("qwen3_next", "blk.0.ffn_down_exps"),
        ("qwen3_next", "output"),
        ("qwen3_5_text", "blk.0.attn_gate"),
        ("qwen3_5_text", "blk.1.attn_v"),
        ("gemma4_text", "blk.1.attn_k"),
        ("gemma4_text", "blk.2.attn_q"),
        ("gemma4_text", "blk.0.proj"),
        ("gemma4_text", "token_embd"),
    ],
)
def test_a_lone_pair_loses_nothing_by_the_steps_that_are_skipped(adapted, kind, weight, tmp_path):
    m = adapted(kind)
    own = {name: x for name, x in m.values.items() if name.startswith(weight + ".")}
    among = {name: x * (name in own) for name, x in m.values.items()}
    alone, expected = (
        m.run(start=write_adapter(tmp_path / "adapter.gguf", m.family, values), room=1).gradients
        for values in (own, among)
    )
    assert len(alone) == 2
    for name, ours in alone.items():
        assert relative_error(ours, expected[name]) < 1e-10


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_a_model_that_sees_learns_from_text_as_its_blind_twin_does(adapted, kind, tmp_path):
    twin, seeing = adapted(kind), Adapted(tmp_path, kind.replace("3", "3_vl") + "_text")
    assert seeing.family != twin.family and seeing.run().bytes == twin.run().bytes


def test_a_start_without_alpha_keeps_its_scale_of_one(adapted, tmp_path):
    m = adapted("llama")
    keys, tensors = gguf_file.read(m.adapter)
    del keys["adapter.lora.alpha"]
    ours = m.run(start=gguf_file.write(tmp_path / "bare.gguf", keys, tensors))
    same = m.run(start=write_adapter(tmp_path / "same.gguf", m.family, m.values, alpha=4.0))
    assert ours.alpha == 0 and ours.loss == same.loss != m.run().loss


def test_gradients_are_weighted_and_add_up(adapted):
    m = adapted("llama")
    once, thrice = m.run(), m.run(runs=3, weight=0.25)
    assert thrice.loss == once.loss
    assert relative_error(flat(thrice.gradients), 0.75 * flat(once.gradients)) < 1e-12
    idle = m.run([Text([5, 6], [-1, -1])])
    assert idle.loss == 0 and not flat(idle.gradients).any()


@pytest.mark.parametrize("preset", ["Q8_0", "Q4_0"])
def test_a_quantized_base_has_nearly_the_gradients_of_its_floats(adapted, preset, tmp_path):
    m, small, wide = adapted("llama"), tmp_path / "small.gguf", tmp_path / "wide.gguf"
    quern("quantize", m.model, small, preset)
    quern("quantize", "--allow-requantize", small, wide, "F32")
    batch = texts(70, 60)
    ours, expected = (Gradients(model, batch, start=m.adapter) for model in (small, wide))
    assert ours.loss == pytest.approx(expected.loss, rel=2e-3)
    assert ours.loss_alone == pytest.approx(expected.loss, rel=2e-3)
    assert 0 < relative_error(flat(ours.gradients), flat(expected.gradients)) < 0.02
    assert (
        Gradients(small, batch, start=m.adapter, isa="scalar", threads=3, room=1).bytes
        == ours.bytes
    )


def test_a_targets_gradient_does_not_round_its_neighbours_away(tmp_path):
    """Real rows of logits share a large part. It cancels only while the gradients add up to 0."""
    base, small, wide = Checkpoint(vocab_size=1024), tmp_path / "small.gguf", tmp_path / "wide.gguf"
    head = base.tensors["lm_head.weight"]
    head[:] = head / 8 + np.random.default_rng(0).choice([-0.5, 0.5], head.shape[1])
    quern("quantize", base.save(tmp_path / "base"), small, "Q8_0")
    quern("quantize", "--allow-requantize", small, wide, "F32")
    ours, expected = (flat(Gradients(m, BATCH).gradients) for m in (small, wide))
    assert relative_error(ours, expected) < 0.02


def test_a_new_adapter_is_drawn_as_peft_draws_it(adapted):
    m = adapted("mixtral")
    new = Gradients(m.model, BATCH, rank=8, alpha=3, targets="all,token_embd", seed=5)
    assert new.alpha == 3
    assert new.values["blk.1.ffn_down_exps.weight.lora_a"].shape == (4, 8, 96)
    drawn = new.values.pop("token_embd.weight.lora_b")
    assert drawn.std() == pytest.approx(1, abs=0.1)
    assert not new.values.pop("token_embd.weight.lora_a").any()
    for name, x in new.values.items():
        bound = x.shape[-1] ** -0.5 * name.endswith("_a")
        assert np.abs(x).max() <= bound and x.std() == pytest.approx(bound / 3**0.5, rel=0.1)
        assert new.gradients[name].any() == name.endswith("_b")

    # It reads its checkpoint too, and a weight's numbers do not depend on the other targets.
    name = "blk.0.attn_k.weight.lora_a"
    same, other = (Gradients(m.folder, BATCH, rank=8, targets="k_proj", seed=s) for s in (5, 6))
    assert same.loss == other.loss == new.loss
    assert np.array_equal(same.values[name], new.values[name])
    assert not np.array_equal(other.values[name], new.values[name])
    assert not np.array_equal(new.values[name.replace("_k", "_v")], new.values[name])


@pytest.mark.parametrize(
    "kind, targets, expected",
    [
        ("llama", "q_proj, attn_v.weight", "0.attn_q 0.attn_v 1.attn_q 1.attn_v"),
        ("llama", "blk.1.ffn_up,model.layers.0.mlp.down_proj", "0.ffn_down 1.ffn_up"),
        ("llama", "embed_tokens,lm_head", "output token_embd"),
        ("gpt2", "c_proj", "0.attn_output 0.ffn_down 1.attn_output 1.ffn_down"),
        ("mixtral", "w1,blk.0.ffn_gate_inp", "0.ffn_gate_exps 0.ffn_gate_inp 1.ffn_gate_exps"),
        ("qwen3_5_text", "in_proj_z,o_proj", "0.attn_gate 1.attn_output"),
    ],
)
def test_targets_have_either_kind_of_name(adapted, kind, targets, expected):
    values = Gradients(adapted(kind).model, texts(1), targets=targets, runs=0).values
    weights = {name.removeprefix("blk.").split(".weight")[0] for name in values}
    assert sorted(weights) == expected.split()


def test_the_usual_targets_are_the_layers_matrices_but_for_routers(adapted):
    m = adapted("qwen3_5_moe_text")
    usual = {name for name in m.values if name.startswith("blk.") and "ffn_gate_inp" not in name}
    assert Gradients(m.model, texts(1), runs=0).values.keys() == usual
    assert len(usual) == 2 * (5 + 4 + 2 * 6)


@pytest.mark.parametrize(
    "kind, batch, settings, message",
    [
        ("llama", BATCH, {"targets": "attn_q,qkv_proj"}, "'qkv_proj': is not among"),
        ("llama", BATCH, {"targets": "attn_norm"}, "adapted: token_embd, output, attn_q, attn_k"),
        ("llama", BATCH, {"targets": "attn_q,"}, "target ''"),
        ("gpt2", BATCH, {"targets": "lm_head"}, "tied to its embeddings"),
        ("gpt2", BATCH, {"targets": "position_embd"}, "'position_embd': is not among"),
        ("gemma4_text", BATCH, {"targets": "per_layer_model_proj"}, "is not among"),
        ("llama", BATCH, {"rank": 0}, "a rank of 0"),
        ("llama", BATCH, {"rank": 4097}, "a rank of 4097"),
        ("llama", BATCH, {"alpha": "nan"}, "alpha is nan"),
        ("llama", BATCH, {"max_rows": 55}, "has 56 tokens, not 1 to 55"),
        ("llama", BATCH, {"max_rows": 1 << 21}, "a batch of 2097152 tokens"),
        ("llama", [Text([288], [1])], {}, "token 288 is outside"),
        ("llama", [Text([1], [-2])], {}, "token -2 is outside"),
        ("llama", [*BATCH, Text([], [])], {}, "do not make up its 56 tokens"),
        ("gpt2", texts(257), {}, "257 tokens, and the model 256 positions"),
    ],
)
def test_refusals(adapted, kind, batch, settings, message):
    done = probe(adapted(kind).model, batch, **settings)
    assert done.returncode == 1 and message in done.stderr.decode()


def test_a_start_that_inference_refuses_is_refused(adapted, tmp_path):
    values = {"position_embd.weight.lora_a": (2, 64), "position_embd.weight.lora_b": (256, 2)}
    path = write_adapter(tmp_path / "a.gguf", "gpt2", {k: np.ones(v) for k, v in values.items()})
    assert b"the weight cannot be adapted" in probe(adapted("gpt2").model, BATCH, start=path).stderr
    assert b"general.architecture" in probe(adapted("llama").model, BATCH, start=path).stderr


@pytest.mark.parametrize("kind, family", [("mamba", "mamba"), ("glm4_moe", "glm4moe")])
def test_other_families_are_refused_by_name(kind, family, tmp_path):
    message = probe(Checkpoint(kind).save(tmp_path), BATCH).stderr.decode()
    assert f"a {family} model cannot be trained" in message and "llama, phi3, qwen2" in message


@pytest.mark.skipif(SANITIZED, reason="ASan cannot start behind another malloc")
@pytest.mark.parametrize("anew", [True, False])
def test_each_allocation_may_fail(adapted, anew, tmp_path):
    m, log = adapted("llama"), tmp_path / "log"

    def run(at):
        env = os.environ | {"LD_PRELOAD": str(BUILD / "tests/libfailing.so")}
        env |= {"FAILING_AT": str(at), "FAILING_LOG": str(log)}
        done = probe(m.model, texts(5), env, **{} if anew else {"start": m.adapter})
        *calls, (_, live, _) = map(str.split, log.read_text().splitlines())
        return done, calls, int(live)

    whole, calls, live = run(0)
    assert whole.returncode == 0 and len(calls) > 20
    for _, at, _ in chosen(calls):
        done, _, left = run(at)
        assert done.stdout == whole.stdout or (done.returncode == 1 and b"memory" in done.stderr)
        assert left <= live, at
