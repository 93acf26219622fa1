"""The tensors in the files of Gemma 4, gpt-oss and DeepSeek's kin. It uses nothing of qjax."""

import numpy as np


def linears(shapes, bias=False):
    biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items() if bias}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


def norms(size, *names):
    return {f"{name}.weight": (size,) for name in names}


def mlp(prefix, size, width, bias=False):
    shapes = {"gate": (size, width), "up": (size, width), "down": (width, size)}
    return linears({f"{prefix}.{name}_proj": shape for name, shape in shapes.items()}, bias)


def experts(prefix, count, *sizes):
    return {name: shape for index in range(count) for name, shape in mlp(f"{prefix}.{index}", *sizes).items()}


def attention(config, size, kv_heads, own="kv"):
    width, queries = config["hidden_size"], config["num_attention_heads"] * size
    shapes = {"q": (queries, width), "o": (width, queries)} | dict.fromkeys(own, (kv_heads * size, width))
    return linears({f"self_attn.{name}_proj": shape for name, shape in shapes.items()}, config.get("attention_bias"))


def gemma4_layer(config, index):
    width, count = config["hidden_size"], config["num_hidden_layers"]
    is_global = index == count - 1 or config.get("layer_types", [""] * count)[index] == "full_attention"
    borrows = index >= count - config.get("num_kv_shared_layers", 0)
    size, own = config["global_head_dim" if is_global else "head_dim"], "" if borrows else "k" if is_global else "kv"
    shapes = attention(config, size, config[f"num_{'global_' * is_global}key_value_heads"], own)
    shapes |= norms(size, *(f"self_attn.{name}_norm" for name in "q" + own[:1])) | {"layer_scalar": (1,)}
    shapes |= norms(width, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    shapes |= mlp("mlp", config["intermediate_size"] * (1 + borrows), width)
    if narrow := config.get("hidden_size_per_layer_input"):
        shapes |= linears({"per_layer_input_gate": (narrow, width), "per_layer_projection": (width, narrow)})
        shapes |= norms(width, "post_per_layer_input_norm")
    if total := config.get("num_experts"):
        shapes |= {"router.proj.weight": (total, width), "router.scale": (width,), "router.per_expert_scale": (total,)}
        shapes |= norms(width, "pre_feedforward_layernorm_2", *(f"post_feedforward_layernorm_{n}" for n in (1, 2)))
        shapes |= experts("experts", total, config["moe_intermediate_size"], width)
    return shapes


def gpt_oss_layer(config, index):
    width, count = config["hidden_size"], config["num_local_experts"]
    shapes = attention(config, config["head_dim"], config["num_key_value_heads"])
    shapes |= {"self_attn.sinks": (config["num_attention_heads"],)} | linears({"mlp.router": (count, width)}, True)
    return shapes | experts("mlp.experts", count, config["intermediate_size"], width, True)


def deepseek_layer(config, index):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    latent, rank = config["kv_lora_rank"], config["q_lora_rank"]
    still, rotated, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
    biased = {"kv_a_proj_with_mqa": (latent + rotated, width), "o_proj": (width, heads * value)}
    plain = {"kv_b_proj": (heads * (still + value), latent), "kv_a_layernorm": (latent,)}
    plain["q_b_proj" if rank else "q_proj"] = heads * (still + rotated), rank or width
    if rank:
        biased["q_a_proj"], plain["q_a_layernorm"] = (rank, width), (rank,)
    shapes = {f"self_attn.{n}": s for n, s in (linears(biased, config.get("attention_bias")) | linears(plain)).items()}
    kinds, count, size = config.get("mlp_layer_types"), config["n_routed_experts"], config["moe_intermediate_size"]
    if kinds[index] == "dense" if kinds else index < config.get("first_k_dense_replace", 1):
        return shapes | mlp("mlp", config["intermediate_size"], width)
    shapes |= {"mlp.gate.weight": (count, width), "mlp.gate.e_score_correction_bias": (count,)}
    shapes |= mlp("mlp.shared_experts", config["n_shared_experts"] * size, width)
    return shapes | experts("mlp.experts", count, size, width)


LAYERS = {"gemma4": gemma4_layer, "gpt_oss": gpt_oss_layer} | dict.fromkeys(("deepseek", "kimi", "glm"), deepseek_layer)


def weight_shapes(config):
    (layer,) = (each for start, each in LAYERS.items() if config["model_type"].startswith(start))
    width, count, tokens = config["hidden_size"], config["num_hidden_layers"], config["vocab_size"]
    shapes = {"embed_tokens.weight": (tokens, width), "norm.weight": (width,)}
    if size := config.get("hidden_size_per_layer_input"):
        shapes |= linears({"embed_tokens_per_layer": (tokens, count * size), "per_layer_projection_norm": (size,)})
        shapes |= linears({"per_layer_model_projection": (count * size, width)})
    for index in range(count):
        own = norms(width, "input_layernorm", "post_attention_layernorm") | layer(config, index)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}
    head = {} if layer is gemma4_layer else {"lm_head.weight": (tokens, width)}
    return head | {f"model.{name}": shape for name, shape in shapes.items()}


def interleave_experts(tensors):
    """As gpt-oss's float files have them: [experts, in, out], with gates and ups by turns."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for prefix in {name.partition(".experts.")[0] + ".experts" for name in tensors.keys() - stacked.keys()}:
        count = sum(name.startswith(prefix) and name.endswith("down_proj.bias") for name in tensors)
        for leaf, suffix in (("weight", ""), ("bias", "_bias")):
            gate, up, down = (
                np.stack([tensors[f"{prefix}.{index}.{part}_proj.{leaf}"].T for index in range(count)])
                for part in ("gate", "up", "down")
            )
            stacked[f"{prefix}.gate_up_proj{suffix}"] = np.stack([gate, up], -1).reshape(*gate.shape[:-1], -1)
            stacked[f"{prefix}.down_proj{suffix}"] = down
    return stacked
