"""Tiny checkpoints of the embedders beyond BERT, with their publishers' settings but for the sizes.

model = ModernBert(labels=1)
model.save(tmp_path / "model")
"""

import numpy as np
from checkpoint import Checkpoint, write_safetensors
from encoder import save_files, sentence_files, tokenizer_of
from vocab_files import added


def grid(rng, shape):
    return rng.integers(-40, 41, shape, np.int8) / np.float32(128)


class Tiny:
    """A subclass has `settings`, the kind of its `words`, and the `shapes` of its tensors."""

    gain = 1

    def __init__(self, width=64, labels=0, **settings):
        self.config = self.settings(width) | {"vocab_size": 384} | settings
        if labels:
            self.config["architectures"] = [type(self).__name__ + "ForSequenceClassification"]
            self.config["id2label"] = {str(i): f"kind {i}" for i in range(labels)}
        self.tokenizer = tokenizer_of(self.words)
        self.files = {} if labels else sentence_files()
        self.files["tokenizer_config.json"] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": self.tokenizer["added_tokens"][self.words != "bert"]["content"],
            "model_input_names": ["input_ids", "attention_mask"],
        }
        rng, self.tensors = np.random.default_rng(1), {}
        for name, shape in self.shapes(width, labels).items():
            name += "" if name.endswith("bias") else ".weight"
            is_gain = len(shape) == 1 and name.endswith("weight")
            self.tensors[name] = grid(rng, shape) * np.float32(64 / width) ** 0.5
            self.tensors[name] += self.gain * is_gain

    def save(self, folder):
        own = {"config.json": self.config, "tokenizer.json": self.tokenizer}
        save_files(folder, own | self.files)
        write_safetensors(folder / "model.safetensors", self.tensors)
        return folder


def in_layers(prefix, count, shapes):
    return {f"{prefix}.{i}.{name}": shape for i in range(count) for name, shape in shapes.items()}


class ModernBert(Tiny):
    words = "roberta"

    def settings(self, width):
        return {
            "architectures": ["ModernBertModel"],
            "model_type": "modernbert",
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_attention_heads": 4,
            "num_hidden_layers": 4,
            "max_position_embeddings": 8192,
            "local_attention": 24,
            "global_attn_every_n_layers": 3,
            "global_rope_theta": 160000.0,
            "local_rope_theta": 10000.0,
            "hidden_activation": "gelu",
            "classifier_activation": "gelu",
            "classifier_pooling": "mean",
            "layer_norm_eps": 1e-5,
            "norm_eps": 1e-5,
            "position_embedding_type": "absolute",
            **dict.fromkeys(["attention_bias", "classifier_bias", "mlp_bias", "norm_bias"], False),
            **{"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2},
            "pad_token_id": 1,
        }

    def shapes(self, w, labels):
        layer = {"attn_norm": (w,), "attn.Wqkv": (3 * w, w), "attn.Wo": (w, w), "mlp_norm": (w,)}
        layer |= {"mlp.Wi": (4 * w, w), "mlp.Wo": (w, 2 * w)}
        shapes = in_layers("layers", self.config["num_hidden_layers"], layer)
        del shapes["layers.0.attn_norm"]
        shapes |= {"embeddings.tok_embeddings": (384, w), "embeddings.norm": (w,)}
        shapes["final_norm"] = (w,)
        if not labels:
            return shapes
        head = {"head.dense": (w, w), "head.norm": (w,), "classifier": (labels, w)}
        head["classifier.bias"] = (labels,)
        return {"model." + name: shape for name, shape in shapes.items()} | head


class NomicBert(Tiny):
    words = "bert"

    def settings(self, width):
        sizes = {
            ("n_embd", "hidden_size"): width,
            ("n_inner", "intermediate_size"): 2 * width,
            ("n_head", "num_attention_heads"): 4,
            ("n_layer", "num_hidden_layers"): 2,
            ("layer_norm_epsilon", "layer_norm_eps"): 1e-12,
            ("max_trained_positions", "max_position_embeddings"): 2048,
        }
        off = "causal prenorm parallel_block qkv_proj_bias mlp_fc1_bias mlp_fc2_bias use_rms_norm"
        return {
            "architectures": ["NomicBertModel"],
            "model_type": "nomic_bert",
            **{name: size for names, size in sizes.items() for name in names},
            **dict.fromkeys([*off.split(), "rotary_emb_interleaved"], False),
            "n_positions": 8192,
            "activation_function": "swiglu",
            "rope_parameters": {"rope_theta": 1000.0, "rope_type": "default"},
            "rotary_emb_base": 1000,
            "rotary_emb_fraction": 1.0,
            "rotary_emb_scale_base": None,
            "rotary_scaling_factor": None,
            "type_vocab_size": 2,
        }

    def shapes(self, w, labels):
        layer = {"attn.Wqkv": (3 * w, w), "attn.out_proj": (w, w), "mlp.fc2": (w, 2 * w)}
        layer |= dict.fromkeys(["mlp.fc11", "mlp.fc12"], (2 * w, w))
        layer |= dict.fromkeys(["norm1", "norm1.bias", "norm2", "norm2.bias"], (w,))
        return in_layers("encoder.layers", 2, layer) | {
            "embeddings.word_embeddings": (384, w),
            "embeddings.token_type_embeddings": (2, w),
            "emb_ln": (w,),
            "emb_ln.bias": (w,),
        }


class Gemma(Tiny):
    words, gain = "roberta", 0

    def __init__(self, width=64, **settings):
        super().__init__(width, **settings)
        rng, modules = np.random.default_rng(2), self.files["modules.json"]
        self.dense = {"2_Dense": (2 * width, width), "3_Dense": (width, 2 * width)}
        for path, shape in self.dense.items():
            self.dense[path] = grid(rng, shape)
            modules.insert(-1, {"path": path, "type": "sentence_transformers.models.Dense"})
            self.files[f"{path}/config.json"] = {
                "in_features": shape[1],
                "out_features": shape[0],
                "bias": False,
                "activation_function": "torch.nn.modules.linear.Identity",
            }
        for i, module in enumerate(modules):
            module |= {"idx": i, "name": str(i)}
        modules[-1]["path"] = "4_Normalize"

    def settings(self, width):
        return {
            "architectures": ["Gemma3TextModel"],
            "model_type": "gemma3_text",
            "use_bidirectional_attention": True,
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
            "_sliding_window_pattern": 6,
            "sliding_window": 24,
            "max_position_embeddings": 2048,
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "rms_norm_eps": 1e-6,
            "rope_local_base_freq": 10000.0,
            "rope_scaling": None,
            "rope_theta": 1000000.0,
            "pad_token_id": 1,
        }

    def shapes(self, w, labels):
        norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
        layer = {f"{name}_layernorm": (w,) for name in norms}
        layer |= {"self_attn.q_proj": (256, w), "self_attn.o_proj": (w, 256)}
        layer |= {f"self_attn.{name}_proj": (64, w) for name in "kv"}
        layer |= {f"self_attn.{name}_norm": (64,) for name in "qk"}
        layer |= {f"mlp.{name}_proj": (2 * w, w) for name in ["gate", "up"]}
        layer["mlp.down_proj"] = (w, 2 * w)
        return in_layers("layers", 6, layer) | {"embed_tokens": (384, w), "norm": (w,)}

    def save(self, folder):
        super().save(folder)
        for path, matrix in self.dense.items():
            write_safetensors(folder / path / "model.safetensors", {"linear.weight": matrix})
        return folder


ENCODERS = {"modern-bert": ModernBert, "nomic-bert": NomicBert, "gemma-embedding": Gemma}

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def question(query, document, instruction=INSTRUCTION):
    return f"{OPENING}<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}{CLOSING}"


class Qwen3(Checkpoint):
    """Its vocabulary has "yes", "no" and the marks of a turn. With `labels` it is a classifier."""

    def __init__(self, labels=0, **settings):
        super().__init__("qwen3", **{"max_position_embeddings": 1024} | settings)
        self.config["architectures"] = ["Qwen3ForCausalLM"]
        self.tokenizer_config |= {"tokenizer_class": "PreTrainedTokenizerFast"}
        self.tokenizer_config["pad_token"] = self.tokenizer_config["eos_token"]
        self.files = {}
        model = self.tokenizer["model"]
        for pair in ["y", "e"], ["ye", "s"], ["n", "o"]:
            model["merges"].append(pair)
            model["vocab"]["".join(pair)] = len(model["vocab"])
        self.yes, self.no = model["vocab"]["yes"], model["vocab"]["no"]
        for i, mark in enumerate(["<|im_start|>", "<|im_end|>"], len(model["vocab"])):
            self.tokenizer["added_tokens"].append(added(mark, i, special=True))
        if labels:
            self.config["architectures"] = ["Qwen3ForSequenceClassification"]
            self.config["id2label"] = {str(i): f"LABEL_{i}" for i in range(labels)}
            self.tensors["score.weight"] = self.tensors.pop("lm_head.weight")[:labels]

    def save(self, folder, dtype="F32"):
        save_files(super().save(folder, dtype), self.files)
        return folder
