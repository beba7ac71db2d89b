"""Without -c, the context is the model's, or as much of it as fits in memory."""

import json
import resource
from pathlib import Path

import pytest
from checkpoint import Checkpoint
from conftest import BUILD, SANITIZED, quern
from serving import Server
from towers import Seeing

TRAINED, LAYERS, HEADS = 1 << 22, 32, 32
TOKEN_BYTES = LAYERS * HEADS * 2 * 64 * 2  # keys and values in f16: a TiB in all


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": 64}
    sizes |= {"num_hidden_layers": LAYERS, "hidden_size": 32, "intermediate_size": 32}
    checkpoint = Checkpoint(max_position_embeddings=TRAINED, **sizes)
    return checkpoint.save(tmp_path_factory.mktemp("long"), "F16")


def context_of(model, *flags):
    with Server(model, *flags) as server:
        assert server.complete("rye", 1)["tokens"]
        return server.call("/props")["default_generation_settings"]["n_ctx"]


def test_the_default_fits_in_memory(model):
    memory = int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    alone = context_of(model)
    assert 256 < alone < memory / TOKEN_BYTES
    assert 1.5 * alone < context_of(model, "-ctk", "q8_0", "-ctv", "q8_0")
    assert 256 < context_of(model, "-md", model) < 0.7 * alone
    assert context_of(model, "-c", 512) == 512


@pytest.mark.skipif(
    "QN_HAVE_IMAGES 0" in (BUILD / "config.h").read_text(), reason="a build without images"
)
def test_the_default_leaves_room_for_a_tower_and_its_largest_tile(tmp_path):
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "num_hidden_layers": 64}
    wide = {"intermediate_size": 1 << 14}  # 4 GiB for the 65,536 patches of 16,384 tokens
    seeing = Seeing("qwen3_vl", vision=wide, max_position_embeddings=TRAINED, **heads)
    folder = seeing.save(tmp_path, "F16")
    small, large = (context_of(folder, "--image-max-tokens", n) for n in [16, 16384])
    token_bytes = 64 * HEADS * 2 * seeing.config["text_config"]["head_dim"] * 2
    assert large < TRAINED and (small - large) * token_bytes > min(2 << 30, small * token_bytes / 3)
    assert large > 0.4 * small


def test_a_context_that_fits_is_whole(tmp_path):
    assert context_of(Checkpoint(max_position_embeddings=70001).save(tmp_path)) == 70001


@pytest.mark.skipif(SANITIZED, reason="the sanitizers need the address space")
def test_under_a_limit_the_default_runs_and_a_refusal_names_the_flag(model):
    def generate(*flags, **options):
        def limit():
            resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

        flags = ["-m", model, "-t", 1, "-p", "a", "--grammar", 'root ::= "rye"', "--json", *flags]
        return quern("generate", *flags, preexec_fn=limit, **options)

    assert json.loads(generate().stdout)["text"] == "rye"
    said = generate("-c", 100000, status=1).stderr
    assert b"out of memory" in said and b"100000 tokens" in said and b"(-c)" in said
