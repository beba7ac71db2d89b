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
        size = np.sqrt(x.var(-1, keepdims=True) + c["layer_norm_eps"])
        return (x - x.mean(-1, keepdims=True)) / size * w[name + ".weight"] + w[name + ".bias"]

    def linear(x, name):
        return x @ w[name + ".weight"].reshape(-1, x.shape[-1]).T + w[name + ".bias"]

    patches = squares(pixels, c["patch_size"]).transpose(0, 3, 1, 2)
    n = len(patches)
    x = linear(patches.reshape(n, -1), "embeddings.patch_embedding")
    x += w["embeddings.position_embedding.weight"]
    for layer in (f"encoder.layers.{i}." for i in range(c["num_hidden_layers"])):
        h = norm(x, layer + "layer_norm1")
        q, k, v = (linear(h, f"{layer}self_attn.{name}_proj") for name in "qkv")
        q, k, v = (a.reshape(n, c["num_attention_heads"], -1).swapaxes(0, 1) for a in (q, k, v))
        heads = softmax(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])) @ v
        x = x + linear(heads.swapaxes(0, 1).reshape(n, -1), layer + "self_attn.out_proj")
        h = linear(norm(x, layer + "layer_norm2"), layer + "mlp.fc1")
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, layer + "mlp.fc2")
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
    x /= np.sqrt((x * x).mean(-1, keepdims=True) + c["vision_config"]["layer_norm_eps"])
    x *= 1 + w["multi_modal_projector.mm_soft_emb_norm.weight"]
    return x @ w["multi_modal_projector.mm_input_projection_weight"]


# By model_type.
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
}


class Seeing(Checkpoint):
    """It has image_processor and processor too, and `ids` of its special tokens. `settings` are the
    text model's, and `vision` the tower's."""

    def __init__(self, model_type="idefics3", seed=1, vision=(), **settings):
        self.tower = tower = TOWERS[model_type]
        super().__init__(tower.text_type, seed, vocab_size=VOCAB, **settings)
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
        return model.eval().requires_grad_(False), processor

    def normalized(self, tile):
        settings = self.image_processor
        return (tile / 255 - settings["image_mean"]) / settings["image_std"]

    def rows(self, tile):
        weights = {name: x.astype(float) for name, x in self.tensors.items()}
        return self.tower.rows(self.config, weights, self.normalized(tile))

    def tile(self, seed=1):
        side = self.config["vision_config"].get("image_size", 96)
        return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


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
