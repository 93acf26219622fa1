"""A tiny model of each family, with seeded weights under the names of its published files. It uses nothing of qjax."""

import json
import re
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.families import newer_shapes
from tests.families.formats import FORMATS

VOCABULARY, TOKENS = 384, 150
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "torch_dtype": "bfloat16",
}


def family(model_type, name, **keys):
    return SIZES | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | keys


def longrope(pairs, original_length):
    short, long = (np.linspace(1, top, pairs).round(3).tolist() for top in (1.5, 12))
    scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
    return {"rope_scaling": scaling, "original_max_position_embeddings": original_length}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
OPT = family("opt", "OPT", ffn_dim=96, enable_bias=False)
MISTRAL = family("mistral", "Mistral", sliding_window=24)
MIXTRAL = family("mixtral", "Mixtral", intermediate_size=64, num_local_experts=3, num_experts_per_tok=2)
GEMMA = family("gemma", "Gemma", head_dim=64, hidden_act="gelu")
GEMMA2 = family("gemma2", "Gemma2", head_dim=256, query_pre_attn_scalar=100, sliding_window=70) | {
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 4.0,
}
GEMMA3 = family("gemma3_text", "Gemma3", head_dim=32, query_pre_attn_scalar=32, sliding_window=24) | {
    "rope_theta": 1e6,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3_NEW_KEYS = without(GEMMA3, "rope_theta", "rope_scaling") | {
    "layer_types": ["full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
GEMMA3_MULTIMODAL = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": without(GEMMA3, "architectures", "rope_theta", "head_dim", "query_pre_attn_scalar")
    | {"sliding_window_pattern": 2},
    "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
}
PHI3 = family("phi3", "Phi3", hidden_size=192, num_key_value_heads=2, sliding_window=70, **longrope(48, 32))
PHI4 = family("phi3", "Phi3", partial_rotary_factor=0.75, tie_word_embeddings=True, **longrope(12, 192))
QWEN2 = family("qwen2", "Qwen2", use_sliding_window=True, sliding_window=24, max_window_layers=1, **YARN)
QWEN2_MOE = family("qwen2_moe", "Qwen2Moe", num_experts=5, num_experts_per_tok=2, moe_intermediate_size=64) | {
    "shared_expert_intermediate_size": 32
}
QWEN3_MOE = family("qwen3_moe", "Qwen3Moe", head_dim=32, num_experts=6, num_experts_per_tok=3, norm_topk_prob=True) | {
    "moe_intermediate_size": 64
}
LINEAR_AND_FULL = ["linear_attention", "full_attention"]
QWEN3_5 = without(family("qwen3_5_text", "Qwen3_5", head_dim=32, num_hidden_layers=3), "rope_theta") | {
    "full_attention_interval": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "partial_rotary_factor": 0.25},
}
QWEN3_5_MOE = without(QWEN3_5, "intermediate_size") | {
    **{"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"], "num_hidden_layers": 2},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
}
# What no published model has: attention first, with biases and YaRN, and a delta net of other proportions.
QWEN3_5_ODD = QWEN3_5_MOE | {
    **{"layer_types": LINEAR_AND_FULL[::-1], "attention_bias": True, "linear_conv_kernel_dim": 3},
    **{"linear_num_value_heads": 6, "linear_key_head_dim": 24, "linear_value_head_dim": 16},
    "rope_parameters": QWEN3_5["rope_parameters"] | YARN["rope_scaling"] | {"partial_rotary_factor": 0.5},
}
GEMMA4 = without(family("gemma4_text", "Gemma4", head_dim=32, global_head_dim=64, sliding_window=24), "rope_theta") | {
    **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 9.0},
    **{"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1},
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32}
# What no published model has: every part at once, with biases, and other rotations.
GEMMA4_ODD = GEMMA4 | {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "attention_bias": True},
    **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True, **GEMMA4_EXPERTS},
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0, "rope_theta": 5e3},
        "sliding_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 300.0},
    },
}
GEMMA4_UNIFIED = without(GEMMA4, "hidden_size_per_layer_input", "vocab_size_per_layer_input") | {
    "model_type": "gemma4_unified_text",
    "pad_token_id": 0,
}
GPT_OSS = family("gpt_oss", "GptOss", head_dim=32, sliding_window=24, intermediate_size=32, attention_bias=True) | {
    **{"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5, "swiglu_alpha": 1.2}
}
MINISTRAL3 = without(family("ministral3", "Ministral3", head_dim=32, sliding_window=70), "rope_theta") | {
    "rope_parameters": YARN["rope_scaling"] | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
}
DEEPSEEK = family("deepseek_v3", "DeepseekV3", num_key_value_heads=2, first_k_dense_replace=0, n_shared_experts=1) | {
    **{"q_lora_rank": None, "kv_lora_rank": 64, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 48},
    **{"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 32},
    "rope_scaling": YARN["rope_scaling"] | {"mscale": 0.5, "mscale_all_dim": 2.0},
}
GLM = without(DEEPSEEK, "rope_scaling", "first_k_dense_replace") | {
    **{"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "q_lora_rank": 32},
    **{"mlp_layer_types": ["sparse", "dense"], "rope_interleave": False, "attention_bias": True},
    **{"norm_topk_prob": False, "n_shared_experts": 2},
}


def multimodal(model_type, name, text):
    keys = {"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]}
    return keys | {"text_config": without(text, "architectures")}


def with_vision(text, **keys):
    """Qwen3.5 as it is published."""
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [text["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "text_config": without(text, "architectures"),
        "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2},
    } | keys


class Case(NamedTuple):
    """`stacked` keeps a layer's experts in one tensor. `max_model_len` is an option to load it with."""

    config: dict
    format: str = "float"
    stacked: bool = False
    max_model_len: int | None = None


# Where inputs are rounded, each layer spreads the values that fell the other way at a tie.
ONE_LAYER = {"num_hidden_layers": 1}
CASES = {
    "mistral": Case(MISTRAL),
    "gemma": Case(GEMMA),
    "gemma2": Case(GEMMA2),
    "gemma3": Case(GEMMA3_NEW_KEYS),
    "gemma3-multimodal-w4a16": Case(GEMMA3_MULTIMODAL, "w4a16"),
    "phi3": Case(PHI3),
    "phi4-short-w4a16": Case(PHI4, "w4a16", max_model_len=192),
    "qwen2-yarn-window": Case(QWEN2),
    "mixtral-w4a16": Case(MIXTRAL | {"sliding_window": 24}, "w4a16"),
    "mixtral-fp8-static": Case(MIXTRAL | ONE_LAYER, "fp8-static"),
    "qwen2-moe": Case(QWEN2_MOE | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 24}),
    "qwen3-moe-stacked": Case(QWEN3_MOE, stacked=True),
    "qwen3-moe-fp8-block": Case(
        QWEN3_MOE | ONE_LAYER | {"hidden_size": 256, "moe_intermediate_size": 128}, "fp8-block"
    ),
    "qwen3_5": Case(with_vision(QWEN3_5)),
    "qwen3_5-moe-odd-w4a16": Case(QWEN3_5_ODD, "w4a16"),
    "gemma4-odd": Case(GEMMA4_ODD, stacked=True),
    "gemma4-unified-w4a16": Case(multimodal("gemma4_unified", "Gemma4Unified", GEMMA4_UNIFIED), "w4a16"),
    "gpt-oss": Case(GPT_OSS, stacked=True),
    "ministral3": Case(MINISTRAL3),
    "deepseek": Case(DEEPSEEK),
    "glm-w4a16": Case(GLM, "w4a16"),
}

# For llama.cpp's converter, each with the type that it is then quantized to. These avoid what a GGUF file cannot say.
GGUF_CASES = {
    "mistral": (MISTRAL | {"sliding_window": None} | YARN, "Q8_0"),
    "mixtral": (MIXTRAL, "Q4_0"),
    "gemma": (GEMMA, "Q5_0"),
    "gemma2": (GEMMA2 | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}, "Q8_0"),
    "gemma3": (GEMMA3 | {"num_hidden_layers": 6}, "Q4_0"),
    "phi3": (PHI4 | longrope(12, 32), "Q8_0"),
    "qwen2-moe": (QWEN2_MOE, "Q4_0"),
    "qwen3-moe": (QWEN3_MOE | {"hidden_size": 256, "num_hidden_layers": 1, "num_experts": 4}, "Q4_K_M"),
    "qwen35": (QWEN3_5 | {"layer_types": [*LINEAR_AND_FULL, "linear_attention"]}, "Q8_0"),
    # A block of its output's 256 columns spans all value heads.
    "qwen35moe": (QWEN3_5_MOE | {"layer_types": LINEAR_AND_FULL, "linear_num_value_heads": 8}, "Q4_K_M"),
}


def token_ids():
    return np.random.RandomState(0).randint(3, VOCABULARY, TOKENS)


def opt_shapes(config):
    width, size = config["hidden_size"], config["ffn_dim"]
    matrices = {"embed_tokens": (VOCABULARY, width), "embed_positions": (config["max_position_embeddings"] + 2, width)}
    norms = ["final_layer_norm"]
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        matrices |= {f"{layer}.self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
        matrices |= {f"{layer}.fc1": (size, width), f"{layer}.fc2": (width, size)}
        norms += [f"{layer}.self_attn_layer_norm", f"{layer}.final_layer_norm"]
    vectors = {f"model.decoder.{name}.{leaf}": (width,) for name in norms for leaf in ("weight", "bias")}
    return vectors | {f"model.decoder.{name}.weight": shape for name, shape in matrices.items()}


def weight_shapes(config):
    """Each parameter's shape, by its name in a text model's file."""
    kind, width, size = config["model_type"], config["hidden_size"], config.get("intermediate_size")
    if kind == "opt":
        return opt_shapes(config)
    if kind.startswith(tuple(newer_shapes.LAYERS)):
        return newer_shapes.weight_shapes(config)
    head = config.get("head_dim", 256 if "gemma" in kind else width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]

    def mlp(prefix, size, names=("gate_proj", "up_proj", "down_proj")):
        return {f"{prefix}.{n}": s for n, s in zip(names, [(size, width), (size, width), (width, size)], strict=True)}

    def delta_net():
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        rows = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
        shapes = {f"in_proj_{name}": (count, width) for name, count in rows.items()}
        shapes |= {"conv1d": (channels, 1, config["linear_conv_kernel_dim"]), "A_log": (heads,), "dt_bias": (heads,)}
        return {
            f"linear_attn.{n}": s for n, s in (shapes | {"norm": (size,), "out_proj": (width, heads * size)}).items()
        }

    def is_linear(index):
        kinds = config.get("layer_types")
        return kinds[index] == "linear_attention" if kinds else (index + 1) % config.get("full_attention_interval", 1)

    def layer(index):
        shapes = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.o_proj": (width, queries),
        }
        if kind == "phi3":
            fused = {"self_attn.qkv_proj": (queries + 2 * keys, width), "mlp.gate_up_proj": (2 * size, width)}
            return shapes | fused | {"mlp.down_proj": (width, size)}
        shapes |= {f"self_attn.{n}_proj": (rows, width) for n, rows in zip("qkv", (queries, keys, keys), strict=True)}
        if kind in ("gemma2", "gemma3_text"):
            shapes |= {"pre_feedforward_layernorm": (width,), "post_feedforward_layernorm": (width,)}
        if kind.startswith(("gemma3", "qwen3")):
            shapes |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        if is_linear(index):
            shapes = {name: shape for name, shape in shapes.items() if "self_attn" not in name} | delta_net()
        elif "qwen3_5" in kind:
            shapes["self_attn.q_proj"] = (2 * queries, width)
        if kind == "mixtral":
            for expert in range(config["num_local_experts"]):
                shapes |= mlp(f"block_sparse_moe.experts.{expert}", size, ("w1", "w3", "w2"))
            return shapes | {"block_sparse_moe.gate": (config["num_local_experts"], width)}
        if "num_experts" not in config or index in config.get("mlp_only_layers", []):
            return shapes | mlp("mlp", size)
        for expert in range(config["num_experts"]):
            shapes |= mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        if "shared_expert_intermediate_size" in config:
            shapes |= mlp("mlp.shared_expert", config["shared_expert_intermediate_size"])
            shapes["mlp.shared_expert_gate"] = (1, width)
        return shapes | {"mlp.gate": (config["num_experts"], width)}

    modules = {"model.embed_tokens": (VOCABULARY, width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings", "gemma" in kind):
        modules["lm_head"] = (VOCABULARY, width)
    for index in range(config["num_hidden_layers"]):
        modules |= {f"model.layers.{index}.{name}": shape for name, shape in layer(index).items()}
    biased = [name for name in modules if "qwen2" in kind and name.endswith(("q_proj", "k_proj", "v_proj"))]
    biased += [name for name in modules if config.get("attention_bias") and "self_attn" in name and "proj" in name]
    weights = {name if name.endswith(("A_log", "dt_bias")) else f"{name}.weight": s for name, s in modules.items()}
    return weights | {f"{name}.bias": modules[name][:1] for name in biased}


def seeded_weights(config, shapes=None):
    text = config.get("text_config", config)

    def draw(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)  # this generator never changes
        if name.endswith("A_log"):  # from heads that remember a whole prompt to heads that forget at once
            return np.linspace(-6, 2, len(noise)) + 0.3 * noise
        if len(shape) != 2:
            adds_one = re.match("gemma(?!4)|qwen3_5", text["model_type"]) and "linear_attn" not in name
            return 0.3 * noise + (("norm" in name and not adds_one) or "scal" in name)
        return noise * (1.5 if "proj" in name or "experts" in name else 2) / shape[1] ** 0.5

    return {
        name: draw(name, shape).astype(ml_dtypes.bfloat16) for name, shape in (shapes or weight_shapes(text)).items()
    }


def is_quantized(name):
    ends = ("_proj", ".w1", ".w2", ".w3", ".fc1", ".fc2", ".in_proj_qkv", ".in_proj_z", "_with_mqa")
    return name.endswith(tuple(f"{end}.weight" for end in ends))


def stored_and_meant(case):
    """The tensors of the case's file, and the float32 values that they stand for."""
    stored, meant = {}, {}
    for name, weight in seeded_weights(case.config).items():
        write = FORMATS[case.format if is_quantized(name) else "float"].write
        parts, meant[name] = write(weight.astype(np.float32), name)
        path, _, leaf = name.rpartition(".")
        stored |= {f"{path}.{leaf if part == 'weight' else part}": array for part, array in parts.items()}
    return stored, meant


def stack_experts(tensors):
    """As transformers 5 holds them in memory. Only gpt-oss's have biases."""
    if any(".experts.0.down_proj.bias" in name for name in tensors):
        return newer_shapes.interleave_experts(tensors)
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if ".experts.0.down_proj." in name):
        prefix, leaf = name.split(".0.down_proj.weight")
        count = sum(other.startswith(prefix) and other.endswith(f"down_proj.weight{leaf}") for other in tensors)
        for joint, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
            rows = [
                np.concatenate([tensors[f"{prefix}.{i}.{part}.weight{leaf}"] for part in parts]) for i in range(count)
            ]
            stacked[f"{prefix}.{joint}{leaf}"] = np.stack(rows)
    return stacked


def write_folder(folder, config, tensors):
    if config.get("model_type") in ("qwen3_5", "qwen3_5_moe"):
        tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
        tensors |= dict.fromkeys(("model.visual.merger.norm.weight", "mtp.norm.weight"), np.ones(8, np.float32))
    elif config.get("model_type", "").startswith("gemma4") and "text_config" in config:
        tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    elif "text_config" in config:
        tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
        tensors["multi_modal_projector.mm_soft_emb_norm.weight"] = np.ones(8, np.float32)
        tensors["vision_tower.vision_model.post_layernorm.weight"] = np.ones(8, np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: np.array(t, order="C") for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def write_case(folder, case):
    stored, _ = stored_and_meant(case)
    config = case.config | FORMATS[case.format].config
    return write_folder(folder, config, stack_experts(stored) if case.stacked else stored)
