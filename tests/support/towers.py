"""Tiny whole vision-language checkpoints: text model, tower, processor, tokenizer and template.

    model = Seeing("gemma3")                 # with numpy alone; edit it as a Checkpoint
    folder = model.save(tmp_path / "model")
    model.rows(tile)                         # what its tower makes of (height, width, 3) bytes
    encode(folder, [tile])                   # what quern's does

    reference, processor = model.save_by_transformers(tmp_path / "model")

A family is one row of TOWERS.
"""

import copy
import json
import math
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from checkpoint import END, Checkpoint, softmax
from conftest import BUILD, need_module
from tensors import under

VOCAB = 352


class Tower(NamedTuple):
    text_type: str  # in FAMILIES
    config: dict  # around text_config; a token's spelling stands for its id
    text_names: dict  # what the text model's tensors start with instead
    tensor_shapes: Callable  # of the tower and its projector, for the whole config
    image_processor: dict
    processor: dict
    special_tokens: list
    tokenizer_config: dict
    rows: Callable | None = None  # in float64, from the config, the weights and a normalized tile
    text_settings: dict | None = None


# Pieces


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def layer_norm(x, w, name, epsilon):
    size = np.sqrt(x.var(-1, keepdims=True) + epsilon)
    return (x - x.mean(-1, keepdims=True)) / size * w[name + ".weight"] + w[name + ".bias"]


def rms_norm(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def affine(x, w, name):
    return x @ w[name + ".weight"].reshape(-1, x.shape[-1]).T + w[name + ".bias"]


def attend(q, k, v, scale):
    """Each is (patch, head, size)."""
    q, k, v = (a.repeat(q.shape[1] // a.shape[1], 1).swapaxes(0, 1) for a in (q, k, v))
    return (softmax(q @ k.swapaxes(1, 2) * scale) @ v).swapaxes(0, 1).reshape(q.shape[1], -1)


def axial_angles(places, head_size, c, base):
    base = c.get("rope_parameters", {}).get("rope_theta", base)
    return places[:, None, None] * base ** (-np.arange(head_size // 4) / (head_size // 4))


def rotate(x, angles):
    first, second = np.split(x, 2, -1)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


# SigLIP


def biased(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def siglip_shapes(c):
    width, ffn, patch = c["hidden_size"], c["intermediate_size"], c["patch_size"]
    layer = biased("layer_norm1", width) | biased("layer_norm2", width)
    layer |= biased("mlp.fc1", ffn, width) | biased("mlp.fc2", width, ffn)
    for name in ["q", "k", "v", "out"]:
        layer |= biased(f"self_attn.{name}_proj", width, width)
    shapes = biased("embeddings.patch_embedding", width, 3, patch, patch)
    shapes["embeddings.position_embedding.weight"] = ((c["image_size"] // patch) ** 2, width)
    for i in range(c["num_hidden_layers"]):
        shapes |= under(f"encoder.layers.{i}.", layer)
    return shapes | biased("post_layernorm", width)


def squares(grid, side):
    """From (y, x, ...) to (square, y in it, x in it, ...), without what is left at the edges."""
    rows, columns = grid.shape[0] // side, grid.shape[1] // side
    grid = grid[: rows * side, : columns * side].reshape(rows, side, columns, side, -1)
    return grid.swapaxes(1, 2).reshape(rows * columns, side, side, -1)


def siglip(c, weights, prefix, pixels):
    """Gives (y, x, width)."""
    w = {name.removeprefix(prefix): x for name, x in weights.items()}

    def norm(x, name):
        return layer_norm(x, w, name, c["layer_norm_eps"])

    def linear(x, name):
        return affine(x, w, name)

    patches = squares(pixels, c["patch_size"]).transpose(0, 3, 1, 2)
    n = len(patches)
    x = linear(patches.reshape(n, -1), "embeddings.patch_embedding")
    x += w["embeddings.position_embedding.weight"]
    for layer in (f"encoder.layers.{i}." for i in range(c["num_hidden_layers"])):
        h = norm(x, layer + "layer_norm1")
        q, k, v = (linear(h, f"{layer}self_attn.{name}_proj") for name in "qkv")
        q, k, v = (a.reshape(n, c["num_attention_heads"], -1) for a in (q, k, v))
        x = x + linear(attend(q, k, v, q.shape[-1] ** -0.5), layer + "self_attn.out_proj")
        h = linear(norm(x, layer + "layer_norm2"), layer + "mlp.fc1")
        x = x + linear(gelu_tanh(h), layer + "mlp.fc2")
    side = c["image_size"] // c["patch_size"]
    return norm(x, "post_layernorm").reshape(side, side, -1)


def siglip_config(side, patch, width, ffn, heads):
    return {
        "image_size": side,
        "patch_size": patch,
        "hidden_size": width,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_hidden_layers": 2,
        "layer_norm_eps": 1e-6,
    }


# Idefics3

IDEFICS3_MATRIX = "model.connector.modality_projection.proj.weight"
IDEFICS3_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content is string %} {{ m.content }}{% else %}"
    "{% if m.content[0].type != 'image' %} {% endif %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def idefics3_shapes(c):
    joined = c["vision_config"]["hidden_size"] * c["scale_factor"] ** 2
    shapes = under("model.vision_model.", siglip_shapes(c["vision_config"]))
    return shapes | {IDEFICS3_MATRIX: (c["text_config"]["hidden_size"], joined)}


def idefics3_rows(c, w, pixels):
    grid = siglip(c["vision_config"], w, "model.vision_model.", pixels)
    blocks = squares(grid, c["scale_factor"])
    return blocks.reshape(len(blocks), -1) @ w[IDEFICS3_MATRIX].T


def idefics3(side, patch, scale, processor_type):
    return Tower(
        "llama",
        {
            "vision_config": siglip_config(side, patch, 64, 160, 2),
            "scale_factor": scale,
            "image_token_id": "<image>",
            "pad_token_id": END,
        },
        {"model.": "model.text_model."},
        idefics3_shapes,
        {
            "image_processor_type": processor_type,
            "size": {"longest_edge": 2 * side},
            "max_image_size": {"longest_edge": side},
            "resample": 1,
        },
        {"processor_class": "Idefics3Processor", "image_seq_len": (side // patch // scale) ** 2},
        ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<image>"]
        + ["<global-img>", *(f"<row_{r + 1}_col_{c + 1}>" for r in range(6) for c in range(6))],
        {"eos_token": "<end_of_utterance>", "chat_template": IDEFICS3_TEMPLATE},
        idefics3_rows,
    )


# Gemma 3

GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' }}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "{% endif %}{{ '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def gemma3_shapes(c):
    width = c["vision_config"]["hidden_size"]
    projector = {
        "mm_soft_emb_norm.weight": (width,),
        "mm_input_projection_weight": (width, c["text_config"]["hidden_size"]),
    }
    shapes = under("vision_tower.vision_model.", siglip_shapes(c["vision_config"]))
    return shapes | under("multi_modal_projector.", projector)


def gemma3_rows(c, w, pixels):
    grid = siglip(c["vision_config"], w, "vision_tower.vision_model.", pixels)
    x = squares(grid, len(grid) // round(c["mm_tokens_per_image"] ** 0.5)).mean((1, 2))
    x = rms_norm(x, c["vision_config"]["layer_norm_eps"])
    x *= 1 + w["multi_modal_projector.mm_soft_emb_norm.weight"]
    return x @ w["multi_modal_projector.mm_input_projection_weight"]


# Qwen3-VL and Qwen3.5

QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
QWEN_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def qwen_shapes(config):
    c = config["vision_config"]
    width, ffn, patch = c["hidden_size"], c["intermediate_size"], c["patch_size"]
    merger = biased("linear_fc1", 4 * width, 4 * width)
    merger |= biased("linear_fc2", c["out_hidden_size"], 4 * width)
    layer = biased("norm1", width) | biased("norm2", width)
    layer |= biased("attn.qkv", 3 * width, width) | biased("attn.proj", width, width)
    layer |= biased("mlp.linear_fc1", ffn, width) | biased("mlp.linear_fc2", width, ffn)
    shapes = biased("patch_embed.proj", width, 3, 2, patch, patch)
    shapes["pos_embed.weight"] = (c["num_position_embeddings"], width)
    for i in range(c["depth"]):
        shapes |= under(f"blocks.{i}.", layer)
    for i in range(len(c["deepstack_visual_indexes"])):
        shapes |= under(f"deepstack_merger_list.{i}.", merger | biased("norm", 4 * width))
    return under("model.visual.", shapes | under("merger.", merger | biased("norm", width)))


def qwen_rows(config, weights, pixels):
    c = config["vision_config"]
    w = {name.removeprefix("model.visual."): x for name, x in weights.items()}
    grid = [side // c["patch_size"] for side in pixels.shape[:2]]
    n, side = math.prod(grid), math.isqrt(c["num_position_embeddings"])

    def norm(x, name):
        return layer_norm(x, w, name, 1e-6)

    def blocks(x):
        return squares(x.reshape(*grid, -1), 2).reshape(n // 4, -1)

    def merge(x, name):
        x = affine(x, w, name + "linear_fc1")
        return affine(x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)), w, name + "linear_fc2")

    frames = squares(pixels, c["patch_size"]).transpose(0, 3, 1, 2)[:, :, None].repeat(2, 2)
    x = affine(frames.reshape(n, -1), w, "patch_embed.proj")
    shares = [1 - abs(np.linspace(0, side - 1, k)[:, None] - np.arange(side)) for k in grid]
    x += np.kron(*(share.clip(0) for share in shares)) @ w["pos_embed.weight"]
    head = c["hidden_size"] // c["num_heads"]
    angles = np.concatenate([axial_angles(a.ravel(), head, c, 1e4) for a in np.indices(grid)], -1)
    deepstack = []
    for i in range(c["depth"]):
        layer = f"blocks.{i}."
        qkv = affine(norm(x, layer + "norm1"), w, layer + "attn.qkv")
        q, k, v = qkv.reshape(n, 3, -1, head).swapaxes(0, 1)
        heads = attend(rotate(q, angles), rotate(k, angles), v, head**-0.5)
        x = x + affine(heads, w, layer + "attn.proj")
        h = affine(norm(x, layer + "norm2"), w, layer + "mlp.linear_fc1")
        x = x + affine(gelu_tanh(h), w, layer + "mlp.linear_fc2")
        if i in c["deepstack_visual_indexes"]:
            name = f"deepstack_merger_list.{len(deepstack)}."
            deepstack.append(merge(norm(blocks(x), name + "norm"), name))
    return np.hstack([merge(blocks(norm(x, "merger.norm")), "merger."), *deepstack])


def qwen(text_type, deepstack, **text):
    sizes = {"depth": 3, "hidden_size": 96, "intermediate_size": 80, "num_heads": 4}
    sizes |= {"patch_size": 6, "num_position_embeddings": 25, "out_hidden_size": 64}
    return Tower(
        text_type,
        {"vision_config": sizes | {"deepstack_visual_indexes": deepstack}, **QWEN_TOKENS},
        {"model.": "model.language_model."},
        qwen_shapes,
        {
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 4 * 12**2, "longest_edge": 30 * 12**2},
            "patch_size": 6,
            "temporal_patch_size": 2,
            "merge_size": 2,
        },
        {"processor_class": "Qwen3VLProcessor"},
        ["<|im_start|>", "<|im_end|>", *QWEN_TOKENS.values()],
        {"eos_token": "<|im_end|>", "chat_template": QWEN_TEMPLATE},
        qwen_rows,
        {"rms_norm_eps": 1e-6, **text},
    )


def three_axes(*sections, **settings):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    return {"rope_parameters": rope | {"mrope_section": list(sections), **settings}}


# Gemma 4

GEMMA4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA4_SOUND = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
GEMMA4_TEMPLATE = (
    GEMMA3_TEMPLATE.replace("<start_of_turn>", "<|turn>")
    .replace("<end_of_turn>", "<turn|>")
    .replace("<start_of_image>", "<|image|>")
)
GEMMA4_MATRIX = "model.embed_vision.embedding_projection.weight"
GEMMA4_NORMS = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
LIMITS = ["input_min", "input_max", "output_min", "output_max"]


def gemma4_shapes(config):
    c = config["vision_config"]
    width, ffn, head = c["hidden_size"], c["intermediate_size"], c["head_dim"]
    queries, keys = head * c["num_attention_heads"], head * c["num_key_value_heads"]
    matrices = {"q": (queries, width), "k": (keys, width), "v": (keys, width)}
    matrices = under("self_attn.", matrices | {"o": (width, queries)})
    matrices |= under("mlp.", {"gate": (ffn, width), "up": (ffn, width), "down": (width, ffn)})
    layer = {f"{name}_layernorm.weight": (width,) for name in GEMMA4_NORMS}
    layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    for name, shape in matrices.items():
        layer[f"{name}_proj.linear.weight"] = shape
        layer |= {f"{name}_proj.{limit}": () for limit in LIMITS if c["use_clipped_linears"]}
    shapes = {
        "patch_embedder.input_proj.weight": (width, 3 * c["patch_size"] ** 2),
        "patch_embedder.position_embedding_table": (2, c["position_embedding_size"], width),
        **{name: (width,) for name in ["std_bias", "std_scale"] if c["standardize"]},
    }
    for i in range(c["num_hidden_layers"]):
        shapes |= under(f"encoder.layers.{i}.", layer)
    projection = {GEMMA4_MATRIX: (config["text_config"]["hidden_size"], width)}
    return under("model.vision_tower.", shapes) | projection


def temper_gemma4(tensors, rng):
    """Sets limits that a good share of the values pass. The tower does not scale its scores, so the
    queries' gains have to."""
    for name, x in tensors.items():
        if "vision_tower" in name and name.endswith("q_norm.weight"):
            x /= 4
        elif name.endswith(tuple(LIMITS)):
            size = rng.integers(24, 48) / (128 if "down_proj" in name or "o_proj" in name else 32)
            tensors[name] = np.array(size if name.endswith("max") else -size, np.float32)


def gemma4_rows(config, weights, pixels):
    c = config["vision_config"]
    w = {name.removeprefix("model.vision_tower."): x for name, x in weights.items()}
    grid = [side // c["patch_size"] for side in pixels.shape[:2]]
    n, head, epsilon = math.prod(grid), c["head_dim"], c["rms_norm_eps"]
    ys, xs = np.indices(grid).reshape(2, n)

    def norm(x, name):
        return rms_norm(x, epsilon) * w[name + ".weight"]

    def linear(x, name):
        low, high, out_low, out_high = (w.get(f"{name}_proj.{limit}") for limit in LIMITS)
        if low is None:
            return x @ w[name + "_proj.linear.weight"].T
        return (x.clip(low, high) @ w[name + "_proj.linear.weight"].T).clip(out_low, out_high)

    def turn(x):
        halves = zip(np.split(x, 2, -1), [xs, ys], strict=True)
        return np.concatenate([rotate(a, axial_angles(at, head, c, 100)) for a, at in halves], -1)

    x = squares(2 * pixels - 1, c["patch_size"]).reshape(n, -1)
    by_x, by_y = w["patch_embedder.position_embedding_table"]
    x = x @ w["patch_embedder.input_proj.weight"].T + by_x[xs] + by_y[ys]
    for layer in (f"encoder.layers.{i}." for i in range(c["num_hidden_layers"])):
        norms, own = [f"{layer}{name}_layernorm" for name in GEMMA4_NORMS], layer + "self_attn."
        q, k, v = (linear(norm(x, norms[0]), own + name).reshape(n, -1, head) for name in "qkv")
        q, k = turn(norm(q, own + "q_norm")), turn(norm(k, own + "k_norm"))
        x = x + norm(linear(attend(q, k, rms_norm(v, epsilon), 1), own + "o"), norms[1])
        gate, up = (linear(norm(x, norms[2]), f"{layer}mlp.{name}") for name in ["gate", "up"])
        x = x + norm(linear(gelu_tanh(gate) * up, layer + "mlp.down"), norms[3])
    x = squares(x.reshape(*grid, -1), c["pooling_kernel_size"]).mean((1, 2))
    x = (x * np.sqrt(c["hidden_size"]) - w.get("std_bias", 0)) * w.get("std_scale", 1)
    return rms_norm(x, epsilon) @ w[GEMMA4_MATRIX].T


def unified_shapes(config):
    c = config["vision_config"]
    width, patch = c["mm_embed_dim"], 3 * (c["patch_size"] * c["pooling_kernel_size"]) ** 2
    shapes = biased("patch_ln1", patch) | biased("patch_dense", width, patch)
    shapes |= biased("patch_ln2", width) | biased("pos_norm", width)
    shapes["pos_embedding"] = (c["mm_posemb_size"], 2, width)
    projection = {GEMMA4_MATRIX: (config["text_config"]["hidden_size"], width)}
    return under("model.vision_embedder.", shapes) | projection


def unified_rows(config, weights, pixels):
    c = config["vision_config"]
    w = {name.removeprefix("model.vision_embedder."): x for name, x in weights.items()}
    side = c["patch_size"] * c["pooling_kernel_size"]
    ys, xs = np.indices([length // side for length in pixels.shape[:2]]).reshape(2, -1)
    x = layer_norm(squares(pixels, side).reshape(len(xs), -1), w, "patch_ln1", 1e-5)
    x = layer_norm(affine(x, w, "patch_dense"), w, "patch_ln2", 1e-5)
    x = layer_norm(x + w["pos_embedding"][xs, 0] + w["pos_embedding"][ys, 1], w, "pos_norm", 1e-5)
    return rms_norm(x, c["rms_norm_eps"]) @ w[GEMMA4_MATRIX].T


def gemma4(model_type, vision, text, pooling=3):
    patches = {"patch_size": 12 // pooling, "pooling_kernel_size": pooling}
    is_unified = model_type == "gemma4_unified"
    name, tokens = "Gemma4" + "Unified" * is_unified, GEMMA4_TOKENS | GEMMA4_SOUND
    return Tower(
        "gemma4_text",
        {
            "model_type": model_type,
            "vision_config": patches | {"rms_norm_eps": 1e-6} | vision,
            **{f"{name}_id": token for name, token in GEMMA4_TOKENS.items()},
        },
        {"model.": "model.language_model."},
        unified_shapes if is_unified else gemma4_shapes,
        {
            "image_processor_type": f"{name}ImageProcessor",
            "max_soft_tokens": 70,
            "image_mean": [0.0] * 3,
            "image_std": [1.0] * 3,
            **patches,
        },
        {
            "processor_class": f"{name}Processor",
            "feature_extractor": {"feature_extractor_type": f"{name}AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": f"{name}VideoProcessor"},
        },
        ["<|turn>", "<turn|>", "<|video|>", *tokens.values()],
        {"extra_special_tokens": tokens, "chat_template": GEMMA4_TEMPLATE},
        unified_rows if is_unified else gemma4_rows,
        {"model_type": model_type + "_text", "enable_moe_block": False} | text,
    )


def gemma4_config(heads, keys, head, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "head_dim": head}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": keys}
    off = {"use_clipped_linears": False, "standardize": False}
    return sizes | {"position_embedding_size": 210} | off | settings


def mask_as_published(model):
    """The forward pass of gemma4_unified in transformers 5.17 lets a picture's rows see each other
    in every layer. The masks that the class makes for a static cache do so in sliding layers
    alone, as Gemma 4's own code and the other sizes do. This makes it always use those."""

    def give_masks(_, args, given):
        names = ["attention_mask", "past_key_values", "position_ids", "mm_token_type_ids"]
        rows = model.get_input_embeddings()(given["input_ids"])
        masks = model.create_masks_for_generate(model.config, rows, *map(given.get, names))
        return args, given | {"attention_mask": masks}

    model.model.register_forward_pre_hook(give_masks, with_kwargs=True)


TWO_WAY = {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}

# By model_type, unless the config has another.
TOWERS = {
    "idefics3": idefics3(64, 8, 2, "Idefics3ImageProcessor"),
    "smolvlm": idefics3(50, 6, 4, "SmolVLMImageProcessor"),  # two pixels are left over
    "gemma3": Tower(
        "gemma3_text",
        {
            "vision_config": siglip_config(112, 7, 96, 80, 4) | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
            **{f"{name}_index": token for name, token in GEMMA3_TOKENS.items()},
        },
        {"": "language_model."},
        gemma3_shapes,
        {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 112, "width": 112},
            "image_seq_length": 16,
            "resample": 2,
        },
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        ["<start_of_turn>", "<end_of_turn>", *GEMMA3_TOKENS.values()],
        {"extra_special_tokens": GEMMA3_TOKENS, "chat_template": GEMMA3_TEMPLATE},
        gemma3_rows,
    ),
    "qwen3_vl": qwen("qwen3_vl_text", [1, 2], **three_axes(4, 2, 2)),
    "qwen3_5": qwen("qwen3_5_text", [], **three_axes(2, 1, 1, partial_rotary_factor=0.5)),
    "gemma4": gemma4(
        "gemma4",
        gemma4_config(4, 4, 16, use_clipped_linears=True),
        {"vocab_size_per_layer_input": VOCAB},
        pooling=2,
    ),
    "gemma4-large": gemma4("gemma4", gemma4_config(2, 2, 72, standardize=True), TWO_WAY),
    "gemma4_unified": gemma4(
        "gemma4_unified",
        {"mm_embed_dim": 80, "output_proj_dims": 80, "mm_posemb_size": 70},
        TWO_WAY,
    ),
}


class Seeing(Checkpoint):
    """It has image_processor and processor too, and `ids` of its special tokens. `settings` are the
    text model's, and `vision` the tower's."""

    def __init__(self, model_type="idefics3", seed=1, vision=(), **settings):
        self.tower = tower = TOWERS[model_type]
        settings = (tower.text_settings or {}) | settings
        text_type = settings.pop("model_type", tower.text_type)
        super().__init__(tower.text_type, seed, vocab_size=VOCAB, **settings)
        self.config["model_type"] = text_type
        self.add_tokens(tower.special_tokens)
        self.tokenizer_config |= {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": END}
        self.tokenizer_config |= copy.deepcopy(tower.tokenizer_config)
        colours = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
        self.image_processor = colours | copy.deepcopy(tower.image_processor)
        self.processor = dict(tower.processor)

        end = self.ids[self.tokenizer_config["eos_token"]]
        text = self.config | {"bos_token_id": 0, "eos_token_id": end, "pad_token_id": 0}
        self.config = {"model_type": model_type, "text_config": text}
        self.config["tie_word_embeddings"] = text["tie_word_embeddings"]
        for key, value in copy.deepcopy(tower.config).items():
            self.config[key] = self.ids.get(value, value) if isinstance(value, str) else value
        self.config["vision_config"].update(vision)

        self.tensors = {self.rename(name): x for name, x in self.tensors.items()}
        rng = np.random.default_rng([seed, 1])
        for name, shape in tower.tensor_shapes(self.config).items():
            is_gain = len(shape) == 1 and name.endswith(("weight", "scale"))
            self.tensors[name] = rng.integers(-24, 25, shape, np.int8) / np.float32(128) + is_gain
        if tower.tensor_shapes is gemma4_shapes:
            temper_gemma4(self.tensors, rng)

    def rename(self, name):
        for old, new in self.tower.text_names.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name

    def add_tokens(self, special):
        """Two line ends merge, as they do in real vocabularies, around a picture too."""
        bpe, added = self.tokenizer["model"], self.tokenizer["added_tokens"]
        bpe["vocab"]["\u010a\u010a"] = len(bpe["vocab"])
        bpe["merges"].append(["\u010a", "\u010a"])
        for number, token in enumerate(special, len(bpe["vocab"])):
            added.append(added[0] | {"id": number, "content": token})
        self.ids = {token["content"]: token["id"] for token in added}

    def save(self, folder, dtype="F32"):
        super().save(folder, dtype)
        files = {"preprocessor": self.image_processor, "processor": self.processor}
        for name, settings in files.items():
            if settings is not None:
                (folder / f"{name}_config.json").write_text(json.dumps(settings, indent=1))
        return folder

    def save_by_transformers(self, folder):
        """The same weights, as that library lays them out. Returns its model and its processor."""
        torch, transformers = need_module("torch"), need_module("transformers")
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory() as scratch:
            first = self.save(Path(scratch))
            model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
                first, dtype=torch.float32, output_loading_info=True
            )
            assert not any(loading.values()), loading
            processor = transformers.AutoProcessor.from_pretrained(first)
            model.save_pretrained(folder)
            processor.save_pretrained(folder)
        if model.config.model_type == "gemma4_unified":
            mask_as_published(model)
        return model.eval().requires_grad_(False), processor

    def normalized(self, tile):
        settings = self.image_processor
        return (tile / 255 - settings["image_mean"]) / settings["image_std"]

    def rows(self, tile):
        weights = {name: x.astype(float) for name, x in self.tensors.items()}
        return self.tower.rows(self.config, weights, self.normalized(tile))

    def tile(self, seed=1):
        """Where tiles may vary, each seed has its own shape."""
        side = self.config["vision_config"].get("image_size")
        shape = (side, side) if side else (24 * seed, 84 // seed // 12 * 12)
        return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def probe(tower, tiles=(), text="-", device=None, isa="-", threads=1, status=0):
    """Runs tower_probe.c."""
    folder = "tests/gpu/cuda" if device and device["kind"] == "emulated" else "tests"
    sizes = [side for tile in tiles for side in tile.shape[1::-1]]
    args = [tower, text, device["name"] if device else "cpu", isa, threads, *sizes]
    command = [BUILD / folder / "tower-probe", *map(str, args)]
    pixels = b"".join(tile.tobytes() for tile in tiles)
    done = subprocess.run(command, input=pixels, capture_output=True, timeout=600)
    assert done.returncode == status, done.stderr.decode()
    return done


def describe(tower, **options):
    return json.loads(probe(tower, **options).stderr)


def encode(tower, tiles, **options):
    """The rows of all the tiles, from a folder or a vision file."""
    done = probe(tower, tiles, **options)
    return np.frombuffer(done.stdout, np.float32).reshape(-1, json.loads(done.stderr)["row_width"])
