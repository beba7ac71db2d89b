"""The RWKV families, which transformers lacks. test_rwkv_oracles.py has their variants."""

import re

import tensors
from family import CALIBRATION, DRAFTS, SAME_BITS, Family
from tensors import under

SIZES = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
FINCH = {"lora_rank_tokenshift": 32, "lora_rank_decay": 64}  # RWKV-6's own, below a width of 4096
RANKS = {"w": "decay", "a": "a", "v": "v", "g": "gate"}


def layer_norms(c, *names):
    return {f"{name}.{x}": (c["hidden_size"],) for name in names for x in ["weight", "bias"]}


def squares(c, *names):
    return {f"{name}.weight": (c["hidden_size"],) * 2 for name in names}


def finch_shift(c):
    width, shift, decay = c["hidden_size"], *((FINCH | c)[key] or FINCH[key] for key in FINCH)
    return {f"time_maa_{x}": (1, 1, width) for x in "xwkvrg"} | {
        "time_maa_w1": (width, 5 * shift),
        "time_maa_w2": (5, shift, width),
        "time_decay": (1, 1, width),
        "time_decay_w1": (width, decay),
        "time_decay_w2": (decay, width),
    }


def channel_mix(c, *lerps):
    up = (c["intermediate_size"], c["hidden_size"])
    shares = dict.fromkeys(lerps, (1, 1, c["hidden_size"]))
    return shares | {"key.weight": up, "value.weight": up[::-1]}


def rwkv6(c):
    """Under the names of RWKV's -HF repositories."""
    width, table = c["hidden_size"], (c["vocab_size"], c["hidden_size"])
    time = finch_shift(c) | squares(c, "receptance", "key", "value", "gate", "output")
    time |= layer_norms(c, "ln_x") | {"time_faaaa": (width // c["head_size"], c["head_size"])}
    channel = channel_mix(c, "time_maa_k", "time_maa_r") | squares(c, "receptance")
    layer = layer_norms(c, "ln1", "ln2") | under("attention.", time)
    shapes = {"embeddings.weight": table} | layer_norms(c, "blocks.0.pre_ln", "ln_out")
    for i in range(c["num_hidden_layers"]):
        shapes |= under(f"blocks.{i}.", layer | under("feed_forward.", channel))
    return under("rwkv.", shapes) | {"head.weight": table}


def rwkv7(c):
    """Under the names of flash-linear-attention."""
    width, table = c["hidden_size"], (c["vocab_size"], c["hidden_size"])
    shapes = {"embeddings.weight": table} | layer_norms(c, "layers.0.pre_norm", "norm")
    for i in range(c["num_hidden_layers"]):
        time = {f"x_{x}": (1, 1, width) for x in "rwkvag"} | layer_norms(c, "g_norm")
        time |= squares(c, "r_proj", "k_proj", "v_proj", "o_proj")
        time |= {"k_k": (width,), "k_a": (width,), "r_k": (width // c["head_dim"], c["head_dim"])}
        for x in "wavg" if i else "wag":
            rank = c[f"{RANKS[x]}_low_rank_dim"]
            path = {"0.weight": (rank, width), "2.weight": (width, rank)}
            time |= under(f"{x}_lora.lora.", path | ({} if x == "g" else {"2.bias": (width,)}))
        layer = layer_norms(c, "attn_norm", "ffn_norm") | under("attn.", time)
        shapes |= under(f"layers.{i}.", layer | under("ffn.", channel_mix(c, "x_k")))
    return under("model.", shapes) | {"lm_head.weight": table}


def rwkv6qwen2_layer(c):
    sized = c | {"head_dim": c["hidden_size"] // c["num_attention_heads"], "attention_bias": False}
    shapes = tensors.attention(sized, biased="qkv" * c["attention_bias"])
    shapes |= under("self_attn.", finch_shift(c) | squares(c, "gate")) | tensors.dense(c)
    return shapes | tensors.norms(c, "input_layernorm", "post_attention_layernorm")


def rwkv6qwen2(c):
    table = (c["vocab_size"], c["hidden_size"])
    shapes = {"embed_tokens.weight": table} | tensors.norms(c, "norm")
    for i in range(c["num_hidden_layers"]):
        shapes |= under(f"layers.{i}.", rwkv6qwen2_layer(c))
    return under("model.", shapes) | {"lm_head.weight": table}


# From the two layouts above to that of RWKV's .pth files.
NATIVE = {
    r"^(rwkv|model)\.": "",
    r"^layers": "blocks",
    r"^embeddings": "emb",
    r"^norm": "ln_out",
    r"^lm_head": "head",
    r"pre_ln|pre_norm": "ln0",
    r"attn_norm": "ln1",
    r"ffn_norm": "ln2",
    r"attention|attn": "att",
    r"feed_forward": "ffn",
    r"g_norm": "ln_x",
    r"r_proj": "receptance",
    r"k_proj": "key",
    r"v_proj": "value",
    r"o_proj": "output",
    r"_lora.lora.0.weight": "1",
    r"_lora.lora.2.weight": "2",
    r"_lora.lora.2.bias": "0",
}


def native(weights):
    renamed = {}
    for name, values in weights.items():
        if "_lora" in name:
            values = values.T.copy() if values.ndim == 2 else values[None, None]
        for old, new in NATIVE.items():
            name = re.sub(old, new, name)
        renamed[name] = values
    return renamed


FAMILIES = {
    "rwkv6": Family(
        SIZES | {"head_size": 16, "rescale_every": 1, "layer_norm_epsilon": 1e-5},
        rwkv6,
        {},
        SAME_BITS,
        cpu_ops=True,
    ),
    "rwkv6qwen2": Family(
        SIZES
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
        | {"lora_rank_tokenshift": 8, "lora_rank_decay": 16, "attention_bias": True},
        rwkv6qwen2,
        {},
        cpu_ops=True,
    ),
    "rwkv7": Family(
        SIZES
        | {"head_dim": 16, "norm_eps": 1e-5}
        | {f"{x}_low_rank_dim": n for x, n in {"decay": 16, "a": 12, "v": 8, "gate": 32}.items()},
        rwkv7,
        {},
        SAME_BITS | CALIBRATION | DRAFTS,
        cpu_ops=True,
    ),
}
