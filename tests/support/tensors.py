"""The names and shapes of a checkpoint's tensors, as transformers saves them for a config `c`."""


def under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def norms(c, *names):
    return {f"{name}.weight": (c["hidden_size"],) for name in names}


def attention(c, parts="qkvo", normed=False, biased="", output_gate=False):
    width, head = c["hidden_size"], c["head_dim"]
    q, kv = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    sizes = {"q": (q * (1 + output_gate), width), "o": (width, q)}
    biased += "qkvo" * c.get("attention_bias", False)
    shapes = {}
    for x in parts:
        shapes[f"{x}_proj.weight"] = shape = sizes.get(x, (kv, width))
        if x in biased:
            shapes[f"{x}_proj.bias"] = shape[:1]
        if x in "qk" and normed:
            shapes[f"{x}_norm.weight"] = (head,)
    return under("self_attn.", shapes)


def gated(c, size, names=("gate_proj", "up_proj", "down_proj")):
    up = (size, c["hidden_size"])
    return {f"{x}.weight": shape for x, shape in zip(names, [up, up, up[::-1]], strict=True)}


def mixture(c, count, expert):
    shapes = {"gate.weight": (count, c["hidden_size"])}
    for i in range(count):
        shapes |= under(f"experts.{i}.", expert)
    return shapes


def dense(c):
    return under("mlp.", gated(c, c["intermediate_size"]))


def mixtral_experts(c):
    expert = gated(c, c["intermediate_size"], ["w1", "w3", "w2"])
    return under("block_sparse_moe.", mixture(c, c["num_local_experts"], expert))


def qwen_experts(c):
    shapes = mixture(c, c["num_experts"], gated(c, c["moe_intermediate_size"]))
    if size := c.get("shared_expert_intermediate_size"):
        shapes |= under("shared_expert.", gated(c, size))
        shapes["shared_expert_gate.weight"] = (1, c["hidden_size"])
    return under("mlp.", shapes)


def delta_net(c):
    width, heads, size = c["hidden_size"], c["linear_num_value_heads"], c["linear_key_head_dim"]
    channels = (2 * c["linear_num_key_heads"] + heads) * size
    return {
        "in_proj_qkv.weight": (channels, width),
        "in_proj_z.weight": (heads * size, width),
        "in_proj_a.weight": (heads, width),
        "in_proj_b.weight": (heads, width),
        "conv1d.weight": (channels, 1, c["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (size,),
        "out_proj.weight": (width, heads * size),
    }


def llama_layer(c, _, ffn=dense, **options):
    """The options are those of attention()."""
    shapes = norms(c, "input_layernorm", "post_attention_layernorm")
    return shapes | attention(c, **options) | ffn(c)


def qwen35_layer(c, i, ffn=dense):
    if c["layer_types"][i] != "linear_attention":
        return llama_layer(c, i, ffn, normed=True, output_gate=True)
    shapes = norms(c, "input_layernorm", "post_attention_layernorm")
    return shapes | under("linear_attn.", delta_net(c)) | ffn(c)


def phi3_layer(c, _):
    width, ffn = c["hidden_size"], c["intermediate_size"]
    rows = (c["num_attention_heads"] + 2 * c["num_key_value_heads"]) * c["head_dim"]
    return {
        **norms(c, "input_layernorm", "post_attention_layernorm"),
        **attention(c, "o"),
        "self_attn.qkv_proj.weight": (rows, width),
        "mlp.gate_up_proj.weight": (2 * ffn, width),
        "mlp.down_proj.weight": (width, ffn),
    }


def apertus_layer(c, _):
    shapes = norms(c, "attention_layernorm", "feedforward_layernorm") | attention(c, normed=True)
    shapes |= {name: shape for name, shape in dense(c).items() if "gate" not in name}
    return shapes | under("mlp.act_fn.", {"alpha_n": (1,), "alpha_p": (1,), "beta": (), "eps": ()})


def gpt_oss_layer(c, _):
    count, width, ffn = c["num_local_experts"], c["hidden_size"], c["intermediate_size"]
    return {
        **norms(c, "input_layernorm", "post_attention_layernorm"),
        **attention({"attention_bias": True} | c),
        "self_attn.sinks": (c["num_attention_heads"],),
        "mlp.router.weight": (count, width),
        "mlp.router.bias": (count,),
        "mlp.experts.gate_up_proj": (count, width, 2 * ffn),
        "mlp.experts.gate_up_proj_bias": (count, 2 * ffn),
        "mlp.experts.down_proj": (count, ffn, width),
        "mlp.experts.down_proj_bias": (count, width),
    }


def gemma_layer(c, _, parts="qkvo"):
    names = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    shapes = norms(c, *(f"{name}_layernorm" for name in names))
    return shapes | attention(c, parts, normed=True) | dense(c)


def gemma4_layer(c, i):
    width, own, parts = c["hidden_size"], c["hidden_size_per_layer_input"], "qkvo"
    if c["layer_types"][i] == "full_attention":
        c = c | {"head_dim": c["global_head_dim"]}
        if c["attention_k_eq_v"]:
            c, parts = c | {"num_key_value_heads": c["num_global_key_value_heads"]}, "qko"
    if i >= c["num_hidden_layers"] - c["num_kv_shared_layers"]:
        ffn = c["intermediate_size"] * (1 + c["use_double_wide_mlp"])
        c, parts = c | {"intermediate_size": ffn}, "qo"
    shapes = gemma_layer(c, i, parts) | {"layer_scalar": (1,)}
    if own:
        shapes |= norms(c, "post_per_layer_input_norm")
        shapes["per_layer_input_gate.weight"] = (own, width)
        shapes["per_layer_projection.weight"] = (width, own)
    if c["enable_moe_block"]:
        count, ffn = c["num_experts"], c["moe_intermediate_size"]
        shapes |= {
            **norms(c, "pre_feedforward_layernorm_2"),
            **norms(c, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
            "router.proj.weight": (count, width),
            "router.scale": (width,),
            "router.per_expert_scale": (count,),
            "experts.gate_up_proj": (count, 2 * ffn, width),
            "experts.down_proj": (count, width, ffn),
        }
    return shapes


def decoder(c, layer, **options):
    width, table = c["hidden_size"], (c["vocab_size"], c["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    if not c["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    if own := c.get("hidden_size_per_layer_input"):
        total = own * c["num_hidden_layers"]
        shapes["model.embed_tokens_per_layer.weight"] = (c["vocab_size"], total)
        shapes["model.per_layer_model_projection.weight"] = (total, width)
        shapes["model.per_layer_projection_norm.weight"] = (own,)
    for i in range(c["num_hidden_layers"]):
        shapes |= under(f"model.layers.{i}.", layer(c, i, **options))
    return shapes


def mamba(c):
    width, inner = c["hidden_size"], 2 * c["hidden_size"]
    mixer = {
        "in_proj.weight": (2 * inner, width),
        "conv1d.weight": (inner, 1, c["conv_kernel"]),
        "conv1d.bias": (inner,),
        "x_proj.weight": (c["time_step_rank"] + 2 * c["state_size"], inner),
        "dt_proj.weight": (inner, c["time_step_rank"]),
        "dt_proj.bias": (inner,),
        "A_log": (inner, c["state_size"]),
        "D": (inner,),
        "out_proj.weight": (width, inner),
    }
    shapes = {"embeddings.weight": (c["vocab_size"], width)} | norms(c, "norm_f")
    for i in range(c["num_hidden_layers"]):
        shapes |= under(f"layers.{i}.", norms(c, "norm") | under("mixer.", mixer))
    return under("backbone.", shapes)


def gpt2(c):
    width = c["n_embd"]
    biased = {"ln_f": (width,)}
    for i in range(c["n_layer"]):
        biased[f"h.{i}.ln_1"] = biased[f"h.{i}.ln_2"] = (width,)
        biased[f"h.{i}.attn.c_attn"] = (width, 3 * width)
        biased[f"h.{i}.attn.c_proj"] = (width, width)
        biased[f"h.{i}.mlp.c_fc"] = (width, 4 * width)
        biased[f"h.{i}.mlp.c_proj"] = (4 * width, width)
    shapes = {"wte.weight": (c["vocab_size"], width), "wpe.weight": (c["n_positions"], width)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return under("transformer.", shapes)
