"""Each family's files give the tensors that were written, under unfused names, and odd ones are refused."""

import functools
import json
import operator
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint, load_tokenizer
from checkpoints_convert import read_config as read
from checkpoints_convert.families import ARCHITECTURES, FAMILIES, completed
from checkpoints_convert.files.settings import Settings
from pallas_kernels import QuantizedArray, product, unpack_planes
from tests.families import tiny_models as tiny
from tests.families.formats import FORMATS, input_scale
from tests.families.tiny_models import Case

DATA = Path(__file__).parent / "data"
PAGE = Path(__file__).parents[2] / "docs" / "families.md"
CONFIGS = {
    "llama": tiny.family("llama", "Llama"),
    "opt": tiny.OPT,
    "qwen3": tiny.family("qwen3", "Qwen3", head_dim=32),
    **{case.config["model_type"]: case.config for case in tiny.CASES.values()},
    # Its keys and values start inside a block of 128 rows.
    "phi3": tiny.PHI3,
    "gemma3_text": tiny.GEMMA3,
    "qwen2_moe": tiny.QWEN2_MOE,
    "qwen3_moe": tiny.QWEN3_MOE,
    "qwen3_5_text": tiny.QWEN3_5,
    "qwen3_5_moe_text": tiny.QWEN3_5_MOE,
    "qwen3_5_moe": tiny.with_vision(tiny.QWEN3_5_MOE),
    "gemma4": tiny.multimodal("gemma4", "Gemma4", tiny.GEMMA4 | tiny.GEMMA4_EXPERTS | tiny.ONE_LAYER),
    "gemma4_unified": tiny.multimodal("gemma4_unified", "Gemma4Unified", tiny.GEMMA4_UNIFIED | tiny.ONE_LAYER),
    "mistral3": tiny.multimodal("mistral3", "Mistral3", tiny.MISTRAL | tiny.ONE_LAYER),
    "kimi_k25": tiny.multimodal("kimi_k25", "KimiK25", tiny.DEEPSEEK | tiny.ONE_LAYER | {"model_type": "kimi_k2"}),
    "glm4_moe_lite": tiny.without(tiny.GLM, "mlp_layer_types"),
    "gemma4_text": tiny.GEMMA4,
}
COLUMNS = {
    "Float": ["float"],
    "fp8": ["fp8-block", "fp8-static"],
    "compressed-tensors": ["w4a16", "w8a8"],
    "GPTQ, AWQ": ["gptq", "awq"],
}


def values(array):
    """`dequantize` for one scale and no zero point, in NumPy, which compiles nothing."""
    if not isinstance(array, QuantizedArray):
        return array.astype(np.float32)
    codes = unpack_planes(array.planes, array.scheme.bits, array.shape[1])
    codes = codes.view(array.scheme.dtype) if array.encoding.fp8 else codes.astype(int) - array.encoding.bias
    zeros = 0 if array.zero_point is None else product((array.zero_point,), array.shape, (1, 1))
    return ((codes.astype(np.float32) - zeros) * product(array.scale, array.shape, (1, 1))).astype(np.float32)


def assert_holds(checkpoint, meant):
    def find(name):
        return values(functools.reduce(operator.getitem, name.split("."), checkpoint.params))

    for name, want in meant.items():
        parts = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
        module = name.split(".")[-2]
        found = np.concatenate([find(name.replace(module, part)) for part in parts.get(module, [module])])
        np.testing.assert_array_equal(found, want[:, 0] if module == "conv1d" else want, err_msg=name)
    assert all(tensor.nbytes == tensor.read().nbytes for tensor in checkpoint.tensors.values())


def documented():
    """The rows of the page's table, by the names of its columns."""
    lines = [line for line in PAGE.read_text().split("\n## ")[0].splitlines() if line.startswith("| ")]
    names, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def test_the_table_lists_every_family():
    def listed(column):
        return {name for row in documented() for name in re.findall(r"`([\w-]+)`", row[column])}

    assert listed("`model_type`") == set(FAMILIES)
    assert listed("GGUF") == set(ARCHITECTURES)


@pytest.mark.parametrize("model_type", CONFIGS)
@pytest.mark.parametrize("column", [c if c == "fp8" else pytest.param(c, marks=pytest.mark.slow) for c in COLUMNS])
def test_what_the_table_promises(tmp_path, model_type, column):
    (row,) = (row for row in documented() if f"`{model_type}`" in row["`model_type`"])
    assert row[column] == "Yes"
    for name in COLUMNS[column]:
        case = Case(CONFIGS[model_type] | tiny.ONE_LAYER, name)
        assert_holds(load_checkpoint(tiny.write_case(tmp_path / name, case)), tiny.stored_and_meant(case)[1])


@pytest.mark.parametrize("name", ["float", "fp8-block"])
def test_experts_that_are_stacked_on_disk(tmp_path, name):
    case = Case(tiny.QWEN3_MOE | {"moe_intermediate_size": 128}, name, stacked=True)
    assert_holds(load_checkpoint(tiny.write_case(tmp_path, case)), tiny.stored_and_meant(case)[1])


@pytest.mark.parametrize(
    ("config", "renames"),
    [
        (tiny.MIXTRAL, {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}),
        (tiny.GEMMA3_MULTIMODAL, {"model.": "model.language_model."}),
        (tiny.with_vision(tiny.QWEN3_5), {"model.": "model.language_model."}),
        (tiny.QWEN3_5, {"model.": "model.language_model."}),
    ],
)
def test_the_names_of_transformers_5_in_tensors_and_targets(tmp_path, config, renames):
    stored, meant = tiny.stored_and_meant(Case(config, "w4a16"))
    stored = {
        functools.reduce(lambda n, pair: n.replace(*pair), renames.items(), name): t for name, t in stored.items()
    }
    config = json.loads(json.dumps(config | FORMATS["w4a16"].config))
    targets = [name.removesuffix(".weight_packed") for name in stored if name.endswith("_packed")]
    config["quantization_config"]["config_groups"]["group_0"]["targets"] = targets
    (tiny.write_folder(tmp_path, {}, stored) / "config.json").write_text(json.dumps(config))
    assert_holds(load_checkpoint(tmp_path), meant)


def test_each_expert_keeps_its_input_scale(tmp_path):
    inputs = load_checkpoint(tiny.write_case(tmp_path, Case(tiny.MIXTRAL, "fp8-static"))).input_schemes
    experts = "model.layers.1.block_sparse_moe.experts"
    assert inputs[f"{experts}.w2"].scale.tolist() == [input_scale(f"{experts}.{i}.w2.weight") for i in range(3)]


def test_experts_that_cannot_be_stacked_are_refused_on_opening(tmp_path):
    config, expert = tiny.MIXTRAL | FORMATS["gptq"].config, "model.layers.1.block_sparse_moe.experts.2.w2"
    stored, meant = tiny.stored_and_meant(Case(tiny.MIXTRAL, "gptq"))
    reordered = stored | {f"{expert}.g_idx": stored[f"{expert}.g_idx"][::-1]}
    with pytest.raises(UnsupportedError, match="act-order"):
        load_checkpoint(tiny.write_folder(tmp_path, config, reordered))
    one_float = {name: tensor for name, tensor in stored.items() if expert not in name}
    with pytest.raises(UnsupportedError, match=rf"{expert} \(float32\) is not stored like"):
        load_checkpoint(
            tiny.write_folder(tmp_path, config, one_float | {f"{expert}.weight": meant[f"{expert}.weight"]})
        )


def test_an_experts_bias_must_be_zero(tmp_path):
    tensors, name = tiny.seeded_weights(tiny.MIXTRAL), "model.layers.0.block_sparse_moe.experts.1.w1.bias"
    assert_holds(
        load_checkpoint(tiny.write_folder(tmp_path, tiny.MIXTRAL, tensors | {name: np.zeros(64, "f2")})), tensors
    )
    with pytest.raises(UnsupportedError, match=r"w1\.bias is not zero"):
        load_checkpoint(tiny.write_folder(tmp_path, tiny.MIXTRAL, tensors | {name: np.ones(64, "f2")}))


def test_only_multimodal_models_may_have_vision_tensors(tmp_path):
    tensors = tiny.seeded_weights(tiny.GEMMA3) | {"vision_tower.weight": np.ones(2, np.float32)}
    with pytest.raises(CheckpointError, match=r"does not explain: vision_tower\.weight"):
        load_checkpoint(tiny.write_folder(tmp_path, tiny.GEMMA3, tensors))


def rope_of(config):
    return read(config).layers[0].mixer.rope


def test_yarn_matches_transformers():
    for case in json.loads((DATA / "yarn.json").read_text()):
        rope = rope_of(case["config"])
        np.testing.assert_allclose(rope.frequencies, case["frequencies"], rtol=1e-6)
        assert rope.magnitude == pytest.approx(case["magnitude"])


@pytest.mark.parametrize(
    ("keys", "magnitude"),
    [
        ({"attn_factor": 0.8782488562869419}, 1.0),  # DeepSeek-R1-0528-Qwen3-8B's
        ({"attn_factor": 0.5}, 0.5693147),
        ({"attn_factor": 0.5, "attention_factor": 1.25}, 1.25),
    ],
)
def test_attn_factor_multiplies_yarns_usual_magnitude(keys, magnitude):
    rope = rope_of(tiny.QWEN2 | {"rope_scaling": tiny.YARN["rope_scaling"] | keys})
    assert rope.magnitude == pytest.approx(magnitude)
    assert rope.frequencies == rope_of(tiny.QWEN2).frequencies


# Qwen2.5-7B-Instruct-1M's.
CHUNKS = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
MILLION = tiny.family("qwen2", "Qwen2", max_position_embeddings=1010000, dual_chunk_attention_config=CHUNKS)


@pytest.mark.parametrize(
    ("config", "default", "longest"),
    [
        (tiny.MISTRAL, 256, 256),
        (tiny.MISTRAL | {"rope_scaling": {"type": "linear", "factor": 2.5}}, 256, 640),
        (tiny.MISTRAL | {"rope_scaling": {"type": "yarn", "factor": 4}}, 256, 1024),
        (tiny.QWEN2 | {"max_position_embeddings": 80}, 80, 256),
        (tiny.QWEN2 | {"max_position_embeddings": 300}, 300, 300),
        (tiny.GEMMA3, 256, 256),
        (tiny.PHI3, 256, 256),
        (MILLION, 262144, 262144),
        (MILLION | {"max_position_embeddings": 100}, 100, 100),
        (MILLION | {"rope_scaling": {"type": "linear", "factor": 2}}, 262144, 262144),
    ],
)
def test_the_context(config, default, longest):
    assert (read(config).max_position_embeddings, read(config).longest_context) == (default, longest)


def test_an_absent_window_is_not_a_null_one():
    assert read(tiny.without(tiny.MISTRAL, "sliding_window")).layers[0].mixer.window == 4096
    assert read(tiny.MISTRAL | {"sliding_window": None}).layers[0].mixer.window is None


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (tiny.GEMMA3 | {"attn_logit_softcapping": 50.0}, UnsupportedError, "attn_logit_softcapping"),
        (tiny.GEMMA3 | {"use_bidirectional_attention": True}, UnsupportedError, "use_bidirectional_attention"),
        (tiny.GEMMA3 | {"rope_parameters": {"rope_theta": 1e4}}, UnsupportedError, "under full_attention"),
        (tiny.GEMMA2 | {"layer_types": ["chunked_attention"] * 2}, UnsupportedError, "layer_types"),
        (tiny.GEMMA2 | {"layer_types": ["full_attention"]}, CheckpointError, "an entry for each layer"),
        (tiny.GEMMA2 | {"num_hidden_layers": 10**12}, CheckpointError, "at most 4096"),
        (tiny.MISTRAL | {"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        (tiny.MISTRAL | {"num_local_experts": 8}, UnsupportedError, "num_local_experts"),
        (tiny.MIXTRAL | {"num_experts_per_tok": 4}, CheckpointError, "cannot choose 4 of 3"),
        (tiny.PHI4 | {"partial_rotary_factor": 0.5}, CheckpointError, "long_factor.*8 positive numbers"),
        (tiny.PHI3 | {"rope_scaling": {"type": "longrope", "long_mscale": 1.2}}, UnsupportedError, "long_mscale"),
        (tiny.QWEN3_5 | {"layer_types": ["sliding_attention"] * 3}, UnsupportedError, "only linear_attention and"),
        (tiny.QWEN3_5 | {"output_gate_type": "sigmoid"}, UnsupportedError, "output_gate_type"),
        (tiny.with_vision(tiny.QWEN3_5 | {"attn_output_gate": False}), UnsupportedError, "text_config.attn_output"),
        (tiny.QWEN3_5 | {"linear_num_value_heads": 5}, CheckpointError, "cannot share 2 key heads"),
        (tiny.QWEN3_5 | {"linear_conv_kernel_dim": 65}, CheckpointError, "65 taps"),
        (tiny.QWEN3_5_MOE | {"mlp_only_layers": [0]}, UnsupportedError, "mlp_only_layers"),
    ],
)
def test_odd_configs_are_refused(config, error, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        read(config)
    assert caught.type is error


def rewritten(name, path, change_tensors=None, keys=None):
    """A committed file with other tensors, each a pair of its data and type, or with other keys. None removes a key."""
    reader, keys = gguf.GGUFReader(DATA / f"{name}.gguf"), keys or {}
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in keys:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for tensor_name, (data, kind) in (change_tensors or dict)(tensors).items():
        writer.add_tensor(tensor_name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def one_tensor_an_expert(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        data, kind = tensors.pop(name)
        tensors |= {name.replace("_exps", f".{index}"): (expert, kind) for index, expert in enumerate(data)}
    return tensors


def fused(tensors):
    for layer in ("blk.0", "blk.1"):
        for joint, parts in {
            "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
            "attn_qkv": ("attn_q", "attn_k", "attn_v"),
        }.items():
            data, kinds = zip(*(tensors.pop(f"{layer}.{part}.weight") for part in parts), strict=True)
            tensors[f"{layer}.{joint}.weight"] = np.concatenate(data, axis=-2), kinds[0]
    return tensors


@pytest.mark.parametrize("change", [one_tensor_an_expert, fused])
def test_other_gguf_layouts_give_the_same_matrices(tmp_path, change):
    usual, other = (
        load_checkpoint(path) for path in (DATA / "mixtral.gguf", rewritten("mixtral", tmp_path / "m.gguf", change))
    )
    for name, tensor in usual.tensors.items():
        np.testing.assert_array_equal(values(other.tensors[name].read()), values(tensor.read()))
        assert other.tensors[name].nbytes == tensor.nbytes


def test_a_gguf_gives_value_heads_in_the_order_that_adapters_expect(tmp_path):
    """As later converters write it: with projections joined, and a last block that drafts tokens."""

    def joined(tensors):
        for layer in ("blk.0", "blk.2"):
            for joint, parts in {
                "attn_qkv_gate": ("attn_qkv", "attn_gate"),
                "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
            }.items():
                data, kinds = zip(*(tensors.pop(f"{layer}.{part}.weight") for part in parts), strict=True)
                tensors[f"{layer}.{joint}.weight"] = np.concatenate(data), kinds[0]
        data, kind = tensors["blk.2.ssm_out.weight"]
        floats = {"blk.2.ssm_out.weight": (gguf.dequantize(data, kind), None)}
        return tensors | floats | {"blk.3.nextn.enorm.weight": (np.ones(4, np.float32), None)}

    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    keys = {f"qwen35.{key}": value for key, value in (keys | {"full_attention_interval": None}).items()}
    checkpoint = load_checkpoint(rewritten("qwen35", tmp_path / "m.gguf", joined, keys))
    for name, want in tiny.seeded_weights(tiny.QWEN3_5).items():
        if "linear_attn" in name:
            found = (stored := checkpoint.tensors[name]).read()
            assert stored.nbytes == found.nbytes
            order = np.argsort(found.column_order) if getattr(found, "column_order", None) is not None else slice(None)
            np.testing.assert_allclose(values(found)[..., order], want.astype("f4").squeeze(), atol=5e-3, err_msg=name)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nextn_predict_layers": 3}, "less than block_count"),
        ({"nextn_predict_layers": 1, "ssm.inner_size": 130}, "a multiple of ssm.time_step_rank"),
        ({"attention.recurrent_layers": [True]}, "for each block"),
        ({"ssm.v_head_reordered": True}, "ssm.v_head_reordered"),
    ],
)
def test_an_odd_qwen35_gguf_is_refused(tmp_path, keys, message):
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(rewritten("qwen35", tmp_path / "m.gguf", keys={f"qwen35.{k}": v for k, v in keys.items()}))


def test_a_phi_gguf_keeps_its_window_and_strips_spaces_after_its_tokens(tmp_path):
    keys = {"phi3.attention.sliding_window": 24}
    assert load_checkpoint(rewritten("phi3", tmp_path / "a.gguf", keys=keys)).config.layers[1].mixer.window == 24
    for name, strips in (("Phi3", True), ("Other", False)):
        tokenizer = load_tokenizer(rewritten("phi3", tmp_path / f"{name}.gguf", keys={"general.name": name}))
        assert (tokenizer.encode("<|end|>\n the") == tokenizer.encode("<|end|>the")) == strips


@pytest.mark.parametrize("name", ["gemma3", "phi3"])
def test_gguf_tokenizers_match_llama_cpp(name):
    reference, path = np.load(DATA / f"gguf-{name}.npz"), DATA / f"{name}.gguf"
    tokenizer = load_tokenizer(path)
    assert tokenizer.encode(str(reference["text"])) == reference["ids"].tolist()
    ends = tokenizer.convert_ids_to_tokens(load_checkpoint(path).generation.eos_token_ids)
    assert {"<end_of_turn>", "<|end|>"} <= set(ends)


@pytest.mark.parametrize("name", ["gemma", "gemma2", "gemma3", "mistral", "phi3", "qwen2-moe", "qwen3-moe"])
def test_a_gguf_without_a_base_has_its_familys(tmp_path, name):
    config = load_checkpoint(DATA / f"{name}.gguf").config  # made with 1e6 for Gemma 3, and 1e4 for the rest
    keys = {f"{config.model_type}.rope.freq_base{suffix}": None for suffix in ("", "_swa")}
    assert load_checkpoint(rewritten(name, tmp_path / "m.gguf", keys=keys)).config == config


OLLAMA_GEMMA3 = {
    "gemma3.vision.block_count": 27,
    "gemma3.vision.attention.layer_norm_epsilon": 1e-6,
    "gemma3.mm.tokens_per_image": 256,
    "gemma3.rope.global.freq_base": 5e5,
    "gemma3.rope.local.freq_base": 300.0,
    "gemma3.context_length": 131072,
    "tokenizer.ggml.eos_token_ids": [2, 77],
    **dict.fromkeys(("gemma3.rope.freq_base", "gemma3.rope.freq_base_swa", "gemma3.attention.layer_norm_rms_epsilon")),
    **dict.fromkeys(("gemma3.rope.scaling.type", "gemma3.rope.scaling.factor")),
    **dict.fromkeys(("tokenizer.ggml.add_space_prefix", "tokenizer.chat_template")),
}


def test_gemma_3_as_ollama_keeps_it(tmp_path):
    def with_vision(tensors):
        names = ("v.blk.0.attn_q.weight", "v.patch_embedding.bias", "mm.mm_soft_emb_norm.weight")
        return tensors | dict.fromkeys(names, (np.ones(4, np.float32), None))

    blob = rewritten("gemma3", tmp_path / f"sha256-{'a' * 64}", with_vision, OLLAMA_GEMMA3)
    checkpoint, usual = load_checkpoint(blob), load_checkpoint(DATA / "gemma3.gguf")
    config, powers = checkpoint.config, -np.arange(16) / 16
    np.testing.assert_allclose(config.layers[5].mixer.rope.frequencies, 5e5**powers / 8)
    np.testing.assert_allclose(config.layers[0].mixer.rope.frequencies, 300**powers)
    assert (config.layers[0].norms.eps, config.longest_context) == (1e-6, 131072)
    assert checkpoint.tensors.keys() == usual.tensors.keys()
    assert 77 in checkpoint.generation.eos_token_ids

    tokenizer, roles = load_tokenizer(blob), ("system", "user", "assistant", "user")
    assert tokenizer.encode("the end") == load_tokenizer(DATA / "gemma3.gguf").encode("the end")
    chat = [{"role": role, "content": text} for role, text in zip(roles, ("S", "a ", "b", "c"), strict=True)]
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == (
        f"{tokenizer.bos_token}<start_of_turn>user\nS\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize(("layers", "factor", "cap"), [(26, None, None), (34, 8, 30), (6, None, 30)])
def test_ollamas_gemma_3_models_are_known_by_their_depth(layers, factor, cap):
    keys = {"block_count": layers, "context_length": 8192, "final_logit_softcapping": 30.0}
    metadata = {"general.architecture": "gemma3"} | {f"gemma3.{key}": value for key, value in keys.items()}
    found = completed(Settings(metadata, "blob"))
    assert (found.get("gemma3.rope.scaling.factor"), found.get("gemma3.final_logit_softcapping")) == (factor, cap)
