"""Every key of a quantization config is used, known to be descriptive, or refused by name."""

import json
import re
import shutil
from pathlib import Path

import pytest

from checkpoints_convert import UnsupportedError
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.repository import open_folder
from checkpoints_convert.formats.hf.methods import choose_format

DATA = Path(__file__).parent.parent / "data"
QUANTIZED = sorted(path.parent for path in DATA.glob("[pz]*/*/config.json") if "quant" in path.read_text())
# What these hold is free-form, or keyed by names of the writer's choosing.
FREE_FORM, BY_NAME = (
    ("meta", "producer", "observer_kwargs"),
    ("config_groups", "dynamic", "extra_config", "quantized_layers"),
)

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
FP8 = {"quant_method": "fp8"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
NVFP4 = MODELOPT | {"quant_algo": "NVFP4"}
TOKENS = {"dynamic": True, "strategy": "token", "symmetric": False}


def compressed_tensors(**inputs):
    group = {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": TOKENS | inputs}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"group_0": group}}


def mixed(**layer):
    return MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up_proj": layer}}


def choose(folder):
    return choose_format(read_json(folder / "config.json"), open_folder(folder))


def sections(tree, key=None):
    if key not in BY_NAME:
        yield tree
    for name, value in tree.items():
        if isinstance(value, dict) and value and name not in FREE_FORM:
            yield from sections(value, name)


@pytest.mark.parametrize("source", QUANTIZED, ids=lambda folder: folder.name)
def test_an_unknown_key_is_refused_in_any_section_of_any_file(source, tmp_path):
    files = [Path(shutil.copy(path, tmp_path)) for path in (source / "config.json", *source.glob("*quant*.json"))]
    choose(tmp_path)
    for file in files:
        whole = json.loads(original := file.read_text())
        for section in sections(whole.get("quantization_config") or whole.get("compression_config") or whole):
            section["twist"] = False
            file.write_text(json.dumps(whole))
            with pytest.raises(UnsupportedError, match=rf"^{file.name}: .*twist is False"):
                choose(tmp_path)
            section["twist"] = None
        file.write_text(json.dumps(whole))
        choose(tmp_path)
        file.write_text(original)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ | {"bits": 5}, "bits is 5"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, ".format is 'gptq_v2'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is True"),
        (GPTQ | {"method": "qqq"}, "method is 'qqq'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        (GPTQ | {"activation": {"mode": "w4a_nvfp4"}}, "activation is {"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter is {"),
        (GPTQ | {"dynamic": {"+:.*": {"format": "gptq_v2"}}}, "dynamic.+:.*.format is 'gptq_v2'"),
        (GPTQ | {"act_bits": 8}, "act_bits is 8"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"checkpoint_format": "gemv_fast"}, "checkpoint_format is 'gemv_fast'"),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AWQ | {"pack_method": "order"}, "pack_method is 'order'"),
        (AWQ | {"export": {"pack_method": "order"}}, "export.pack_method is 'order'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format is"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is {"),
        (AUTO_ROUND | {"static_kv_dtype": "fp8"}, "static_kv_dtype is 'fp8'"),
        (AUTO_ROUND | {"extra_config": {"up_proj": {"bits": 16, "act_bits": 8}}}, "up_proj.act_bits is 8"),
        (FP8 | {"weight_scale_semantics": "other"}, "weight_scale_semantics is 'other'"),
        (FP8 | {"format": "float8_e5m2"}, "format is 'float8_e5m2'"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        (FP8 | {"dequantize": True}, "dequantize is True"),
        (FP8 | {"weight_block_size": [128, 128], "act_group_size": 32}, "act_group_size is 32"),
        ({"quant_method": "fbgemm_fp8", "weight_block_size": [128, 128]}, "weight_block_size is [128, 128]"),
        (FP8 | {"act_per_tensor": True}, "act_per_tensor is True"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        (NVFP4 | {"group_size": 32}, "group_size is 32"),
        (NVFP4 | {"kv_cache_scheme": "NVFP4"}, "kv_cache_scheme is 'NVFP4'"),
        (NVFP4 | {"quantization": {"kv_cache_quant_algo": "NVFP4"}}, "kv_cache_quant_algo is 'NVFP4'"),
        (NVFP4 | {"kv_cache_quantized_layers": {"a": {"quant_algo": "FP8"}}}, "kv_cache_quantized_layers is {"),
        (NVFP4 | {"quantization": {"quant_algo": "FP8"}}, "quant_algo is 'NVFP4'"),
        (mixed(quant_algo="FP8") | NVFP4, "up_proj.quant_algo is 'FP8'"),
        (mixed(quant_algo="W4A8_AWQ"), "up_proj.quant_algo is 'W4A8_AWQ'"),
        (mixed(quant_algo="NVFP4", weight_scale_encoding="csf"), "weight_scale_encoding is 'csf'"),
        (mixed(quant_algo="NVFP4") | {"quantization": mixed(quant_algo="W4A16_NVFP4")}, "quant_algo is 'NVFP4'"),
        (MODELOPT | {"pre_quant_scale": True}, "pre_quant_scale is True"),
        (MODELOPT | {"kv_cache_scheme": {"num_bits": 4, "type": "float"}}, "num_bits is 4"),
        (MODELOPT | {"config_groups": {"0": {"input_activations": {"dynamic": True}}}}, "dynamic is True"),
        (compressed_tensors() | {"moe_sparsity_config": {"layers": 1}}, "moe_sparsity_config is {"),
        (compressed_tensors(scale_dtype="torch.uint8"), "scale_dtype is 'torch.uint8'"),
        (compressed_tensors(zp_dtype="torch.float16"), "zp_dtype is 'torch.float16'"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(UnsupportedError, match=re.escape(message)):
        choose(tmp_path)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (GPTQ | {"is_marlin_format": False}, "damp_percent static_groups true_sequential model_file_base_name"),
        (GPTQ, "use_exllama exllama_config disable_exllama use_cuda_fp16 tokenizer dataset batch_size model_seqlen"),
        (GPTQ, "block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize pad_token_id"),
        (GPTQ, "cache_block_outputs max_input_length backend lm_head damp_auto_increment hyb_act pack_impl"),
        (GPTQ | {"act_bits": 16, "data_type": "int"}, "act_dynamic act_sym amp autoround_version iters lr train_bs"),
        (AWQ | {"version": "GEMM", "backend": "autoawq"}, "do_fuse fuse_max_seq_len modules_to_fuse zero_point"),
        (FP8 | {"fmt": "float8_e4m3fn", "dequantize": False}, "ignored_layers modules_to_not_convert"),
        (FP8 | {"act_per_tensor": False}, "weight_per_tensor"),
        (MODELOPT | {"has_zero_point": False, "pre_quant_scale": False}, "group_size exclude_modules producer"),
        (compressed_tensors(zp_dtype="torch.int8"), "version run_compressed global_compression_ratio"),
    ],
)
def test_keys_of_older_releases_are_known(tmp_path, config, keys):
    formats = []
    for extra in ({}, dict.fromkeys(keys.split(), 1)):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config | extra}))
        formats.append(type(choose(tmp_path)))
    assert formats[0] is formats[1]


def test_every_public_config_is_accepted(shared):
    folders = ("public-configs", "zoo", "families/public-configs")
    configs = [path for folder in folders for path in shared.glob(f"{folder}/*/config.json")]
    assert len([choose(path.parent) for path in configs if "gpt-oss" not in path.parent.name]) > 40
