"""Quantize a tiny random model with each real producer, and record what the producer's own code makes of it.

    python make.py NAME...

README.md says which packages each name needs. Nothing here imports qjax.
"""

import copy
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

import numpy as np
import tokenizers
import torch
import transformers

HERE = Path(__file__).resolve().parent
PROMPTS = ["The quick", "def f(x):", "1, 2, 3, 4,", "Hello, world"]
TEXT = "café 123\n"
LENGTH, TOP, JITTER = 24, 16, 1e-5
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}


def write_base(folder, architecture):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=128,
        initializer_range=0.1,
        tie_word_embeddings=True,
        **EXPERTS if architecture == "qwen2_moe" else {},
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith(("v_proj.weight", "down_proj.weight")):
            # Rows with no negative weight get a zero point of 0: here at each place in a word, and side by side.
            for rows in (slice(None, None, 9), slice(14, 18)):
                weight.data[rows].abs_()
    model.half().save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="#", pad_token="!")
    wrapped.save_pretrained(folder)


def samples():
    return torch.randint(3, 256, (16, 1, 64), generator=torch.Generator().manual_seed(0))


def gptqmodel(base, out, kind="QuantizeConfig", **settings):
    from gptqmodel import BACKEND, GPTQModel
    from gptqmodel.quantization import config

    # Left to itself, it rounds the stored scales to bfloat16 as it loads them.
    is_old, dtype = version("gptqmodel").startswith("2."), torch.float32 if kind == "FP8Config" else torch.float16
    exact = {"torch_dtype" if is_old else "dtype": dtype}
    settings = {"device": "cpu", "desc_act": False} | settings | ({} if is_old else {"offload_to_disk": False})
    backend = BACKEND({"AWQConfig": "awq_torch", "FP8Config": "auto"}.get(kind, "torch"))
    model = GPTQModel.load(base, getattr(config, kind)(**settings), **exact)
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples()], backend=backend)
    model.save(out)
    return GPTQModel.load(out, device="cpu", backend=backend, **exact).model


def autoawq(base, out):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(base, device_map="cpu")
    tokenizer, settings = transformers.AutoTokenizer.from_pretrained(base), {"q_group_size": 64, "w_bit": 4}
    model.quantize(tokenizer, settings, calib_data=samples()[:, 0].tolist(), max_calib_seq_len=64)
    model.save_quantized(out)
    # Its own forward pass does this too, but only in float16.
    WQLinear_GEMM.forward = lambda w, x: x @ dequantize_gemm(w.qweight, w.qzeros, w.scales, w.w_bit, w.group_size)
    return model.model


def auto_round(base, out, format="auto_round", **settings):
    from auto_round import AutoRound

    rounder = AutoRound(base, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    _, saved = rounder.quantize_and_save(f"{out}-all", format=format)
    shutil.copytree(saved, out)
    backend = transformers.AutoRoundConfig(backend="torch")
    return transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=backend, device_map="cpu")


def llm_compressor(base, out, presets):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    groups = {name: preset_name_to_scheme(name, [f"re:.*{pattern}$"]) for name, pattern in presets.items()}
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups))
    model.save_pretrained(out, save_compressed=True)
    ModelCompressor().decompress_model(model)  # saving packed it in place
    return model


def round_groups_on_a_cpu(x, size, amax, bias, bits, *_):
    """ModelOpt simulates these formats with CUDA kernels. Its packed tensors do the same rounding anywhere."""
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    rows = x.reshape(-1, x.shape[-1])
    if bits == (4, 3):
        packed, scale = MXFP8QTensor.quantize(rows)
        return packed.dequantize(scale=scale).view_as(x)
    packed, scale, outer = NVFP4QTensor.quantize(rows, size, weights_scaling_factor_2=amax.float() / (6 * 448))
    return packed.dequantize(scale=scale, double_scale=outer, block_sizes={-1: size}).view_as(x)


def modelopt(base, out, recipe, by_module=None, cache=None):
    """ModelOpt cannot read its exports, so the reference is the simulation that it exports from."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import export_hf_checkpoint, requantize_resmooth_fused_llm_layers
    from modelopt.torch.quantization.nn.modules import tensor_quantizer

    tensor_quantizer.dynamic_block_quant = round_groups_on_a_cpu
    settings = copy.deepcopy(getattr(mtq, recipe))
    for module, other in (by_module or {}).items():
        own = {entry["quantizer_name"]: entry for entry in getattr(mtq, other)["quant_cfg"]}
        for kind in ("*weight_quantizer", "*input_quantizer"):
            settings["quant_cfg"].append(own.get(kind, {"enable": False}) | {"quantizer_name": f"*{module}{kind}*"})
    if cache is not None:
        settings["quant_cfg"].append({"quantizer_name": "*[kv]_bmm_quantizer", "cfg": {"num_bits": (4, 3), **cache}})
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for weight in model.parameters():
        weight.data *= 1 + 1e-4 * torch.randn_like(weight)  # the simulation and the export round ties differently
    mtq.quantize(model, settings, lambda model: [model(ids) for ids in samples()])
    requantize_resmooth_fused_llm_layers(model)  # the export's first step: q, k and v get one scale
    export_hf_checkpoint(copy.deepcopy(model), export_dir=out)
    return model


ASYMMETRIC = {"sym": False, "group_size": 64}
MIXED = {r"+:.*\.v_proj": {"bits": 8}, r"+:.*\.down_proj": {"bits": 2, "group_size": 32}, r"-:.*\.k_proj": {}}
LAYERS = {"v_proj": {"bits": 8, "group_size": 32}, "model.layers.0.mlp.up_proj": {"bits": 2}, "k_proj": {"bits": 16}}
THREE_BITS = {"bits": 3, "layer_config": LAYERS, "disable_model_free": True}
FP8_RULES = {
    r".*\.up_proj": {"weight_scale_method": "tensor"},
    r".*\.down_proj": {"weight_scale_method": "block", "weight_block_size": [128, 128]},
}
MX_MIXED = {"MXFP8": "[qkv]_proj", "MXFP4xFP8": "o_proj", "MXFP4A16": "(gate|up)_proj", "MXFP8A16": "down_proj"}
MODELOPT_MIXED = {
    "o_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    ".experts.": "W4A16_NVFP4_CFG",
    "shared_expert.gate_proj": "MXFP8_DEFAULT_CFG",
    "shared_expert.up_proj": "MXFP8_DEFAULT_CFG",
    "shared_expert.down_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
}
CAST_CACHE = {"use_constant_amax": True}
# By name: the format, the producer's package, and how to run it.
CASES = {
    "gptq-act-order": ("gptq", "gptqmodel", partial(gptqmodel, group_size=64, desc_act=True)),
    "gptq-mixed": ("gptq", "gptqmodel", partial(gptqmodel, **ASYMMETRIC, dynamic=MIXED)),
    "gptq-3-bit": ("gptq", "gptqmodel", partial(gptqmodel, **ASYMMETRIC, bits=3, desc_act=True)),
    "gptq-old-mixed": ("gptq", "gptqmodel", partial(gptqmodel, **ASYMMETRIC, dynamic=MIXED)),
    "gptq-old-3-bit": ("gptq", "gptqmodel", partial(gptqmodel, **ASYMMETRIC, bits=3)),
    "gptqmodel-fp8": ("fp8", "gptqmodel", partial(gptqmodel, kind="FP8Config", dynamic=FP8_RULES)),
    "gptqmodel-awq": ("awq", "gptqmodel", partial(gptqmodel, kind="AWQConfig", group_size=64)),
    "autoawq": ("awq", "autoawq", autoawq),
    "auto-round": ("auto-round", "auto-round", partial(auto_round, layer_config=LAYERS)),
    "auto-round-3-bit": ("auto-round", "auto-round", partial(auto_round, **THREE_BITS)),
    "auto-round-asymmetric": ("auto-round", "auto-round", partial(auto_round, **ASYMMETRIC)),
    "modelopt-fp8": ("modelopt", "nvidia-modelopt", partial(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt-per-channel": ("modelopt", "nvidia-modelopt", partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG")),
    "modelopt-nvfp4": ("modelopt", "nvidia-modelopt", partial(modelopt, recipe="NVFP4_DEFAULT_CFG", cache={})),
    "modelopt-mixed": (
        "modelopt",
        "nvidia-modelopt",
        partial(modelopt, recipe="FP8_DEFAULT_CFG", by_module=MODELOPT_MIXED, cache=CAST_CACHE),
    ),
    "mxfp4": ("compressed-tensors", "llmcompressor", partial(llm_compressor, presets={"MXFP4": "_proj"})),
    "mx-mixed": ("compressed-tensors", "llmcompressor", partial(llm_compressor, presets=MX_MIXED)),
}
WITH_EXPERTS = ("modelopt-nvfp4", "modelopt-mixed", "mxfp4")
ARCHITECTURES = {name: "qwen2_moe" if name in WITH_EXPERTS else "llama" for name in CASES}


@torch.no_grad()
def record(model, folder):
    """Write expected.npz, and give the facts that index.json keeps."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    ids = samples()[: len(prompts), 0, :LENGTH].clone()
    for row, prompt in zip(ids, prompts, strict=True):
        row[: len(prompt)] = torch.tensor(prompt)

    def logprobs(dtype):
        return model.to(dtype)(ids, use_cache=False).logits.float().log_softmax(-1)

    top, top_ids = logprobs(torch.float32).topk(TOP)
    arrays = {"input_ids": ids, "prompt_lengths": list(map(len, prompts)), "top_ids": top_ids}
    arrays = {name: np.asarray(values, np.int32) for name, values in arrays.items()}
    np.savez_compressed(folder / "expected.npz", top_logprobs=top.numpy(), **arrays)

    def twice_the_noise(dtype, runs):
        gaps = [(logprobs(dtype).gather(-1, top_ids) - top).abs().mean().item() for _ in range(runs)]
        return max(2e-4, float(f"{2 * max(gaps):.2g}"))

    for name, module in model.named_modules():
        if name.endswith(("_proj", "norm")):
            module.register_forward_hook(lambda _, x, y: y * (1 + JITTER * torch.randn_like(y)))
    return {
        "tolerance_float32": twice_the_noise(torch.float32, 16),
        "tolerance_bf16": twice_the_noise(torch.bfloat16, 1),
        "prompts": PROMPTS,
        "text": TEXT,
        "text_ids": tokenizer.encode(TEXT).ids,
    }


def make(name, scratch):
    (kind, package, run), folder = CASES[name], HERE / name
    base, out = scratch / ARCHITECTURES[name], scratch / name
    model = run(str(base), str(out))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for source, pattern in [
        (base, "tokenizer*.json"),
        (out, "*.safetensors*"),
        (out, "config.json"),
        (out, "*quant*.json"),
    ]:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    case = {"name": name, "path": name, "expected": f"{name}/expected.npz", "format": kind}
    case["architecture"] = ARCHITECTURES[name]
    if "cache" in getattr(run, "keywords", ()):
        case["kv_cache"] = "fp8"
    return case | {"producer": f"{package} {version(package)}"} | record(model.eval(), folder)


if __name__ == "__main__":
    index = HERE / "index.json"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # producers leave logs behind
        # Before GPTQModel switches PyTorch's initializers off.
        for architecture in {ARCHITECTURES[name] for name in sys.argv[1:]}:
            write_base(Path(scratch, architecture), architecture)
        made = {name: make(name, Path(scratch)) for name in sys.argv[1:]}
    cases = {case["name"]: case for case in json.loads(index.read_text())} | made
    index.write_text("[\n" + ",\n".join(json.dumps(cases[name]) for name in CASES if name in cases) + "\n]\n")
