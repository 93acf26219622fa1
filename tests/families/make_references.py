"""Remakes `data/`: what transformers and llama.cpp compute for the tiny models. It uses nothing of qjax.

    python -m tests.families.make_references LLAMA_CPP_SOURCE_FOLDER [CASE ...]

It needs PyTorch, transformers, peft, sentencepiece and gguf, and `llama-quantize` and `llama-results` on PATH.
"""

import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import peft
import sentencepiece
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.families import tiny_models
from tests.families.formats import input_scale

DATA = Path(__file__).parent / "data"
TOP = 16
LEAST_TOLERANCE = 2e-4
TEXT = (
    "The tide came in over the flats at four, and the last walkers turned back toward the sea wall. A heron stood "
    "where the channel bends, waiting for whatever the water would bring. By six the boats were afloat again, all 17 "
    "of them, and someone had lit the stove in the harbour office."
)
# For Qwen's later models the converter takes only the vocabularies that it knows, so it is pointed to the tiny one.
CONVERT = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf
from conversion.qwen import Qwen2MoeModel, Qwen3_5MoeTextModel, Qwen3_5TextModel
for model in (Qwen2MoeModel, Qwen3_5MoeTextModel, Qwen3_5TextModel):
    model.set_vocab = model._set_vocab_sentencepiece
Qwen3_5TextModel._SHARED_INPUT_MERGES = ()  # which the llama.cpp that gives the references cannot read
convert_hf_to_gguf.main()
"""
ADAPTED = {
    "qwen3_5": ".*language_model.*proj.*",
    "gemma4-odd": r".*(layers\.[12]\..*(proj|projection|gate)|model_projection)",
    "deepseek": ".*self_attn.*proj.*",
}
ROPES = [
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768},
    {"rope_type": "yarn", "factor": 32.0, "beta_fast": 16, "beta_slow": 2, "truncate": False},
    {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7, "original_max_position_embeddings": 64},
    {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.5},
]


def load(folder, dtype):
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, config.architectures[0])
    model, report = model_class.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    missing = [name for name in report["missing_keys"] if not re.search("vision|visual|projector", name)]
    assert not missing and not report["unexpected_keys"], report
    return model.eval()


def rounding_inputs(case, meant, shake):
    """Rounds the input of each quantized matrix, which is known by its first row, since transformers joins experts."""
    names = {meant[name][0].astype("bfloat16").tobytes(): name for name in meant if tiny_models.is_quantized(name)}
    linear = torch.nn.functional.linear

    def rounded_linear(x, weight, bias=None):
        name = names.get(weight[0].float().numpy().astype("bfloat16").tobytes())
        if name is None:
            return linear(x, weight, bias)
        groups = x.float().unflatten(-1, (-1, min(128, x.shape[-1])))
        groups = groups * (1 + shake * torch.randn_like(groups))
        scale = groups.abs().amax(-1, keepdim=True) / 448 if case.format == "fp8-block" else float(input_scale(name))
        values = (groups / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        return linear(values.flatten(-2).to(x.dtype), weight, bias)

    return (
        mock.patch("torch.nn.functional.linear", rounded_linear) if "fp8" in case.format else contextlib.nullcontext()
    )


def transformers_logprobs(folder, ids, dtype=torch.float32):
    with torch.no_grad():
        return load(folder, dtype)(input_ids=torch.tensor(ids)[None]).logits[0].float().log_softmax(-1).numpy()


def gap(logprobs, other):
    top = np.argsort(-logprobs, axis=1)[:, :TOP]
    return float(np.abs(np.take_along_axis(logprobs - other, top, 1)).mean())


def save(name, ids, logprobs, float32_noise, bfloat16_noise, **more):
    top = np.argsort(-logprobs, axis=1)[:, :TOP]
    tolerances = {"float32": max(LEAST_TOLERANCE, 2 * float32_noise), "bfloat16": 2 * bfloat16_noise}
    print(name, f"noise {float32_noise:.1e} in float32 and {bfloat16_noise:.1e} in bfloat16")
    values = np.take_along_axis(logprobs, top, 1)
    np.savez(DATA / f"{name}.npz", ids=ids, top_ids=top.astype(np.int16), top_logprobs=values, **tolerances, **more)


def from_transformers(name, case, scratch):
    """Noise in float32 is what comes of shaking each value by 1e-5 before it is rounded."""
    ids, (_, meant) = tiny_models.token_ids(), tiny_models.stored_and_meant(case)
    folder = tiny_models.write_folder(
        scratch / name, case.config, tiny_models.stack_experts(meant) if case.stacked else meant
    )

    def run(dtype=torch.float32, shake=0.0):
        with rounding_inputs(case, meant, shake):
            return transformers_logprobs(folder, ids, dtype)

    exact = run()
    save(name, ids, exact, max(gap(exact, run(shake=1e-5)) for _ in range(4)), gap(exact, run(torch.bfloat16)))


def from_peft(name, targets, scratch):
    """An adapter, with the gradient of the mean log-probability."""
    ids, folder = torch.tensor(tiny_models.token_ids()), DATA / f"{name}-lora"
    torch.manual_seed(0)
    config = peft.LoraConfig(r=1, lora_alpha=0.5, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(load(scratch / name, torch.float32), config)
    model.peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    settings = folder / "adapter_config.json"
    settings.write_text(settings.read_text().replace(str(scratch), "."))
    logprobs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    logprobs.mean().backward()
    factors = {re.sub(r"^.*model\.", "", key): each for key, each in model.named_parameters() if "lora_A" in key}
    gradients = {key.partition(".lora_A")[0]: each.grad for key, each in factors.items()}
    np.savez(folder / "expected.npz", logprobs=logprobs.detach(), **gradients)


def train_tokenizer():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=model,
        model_type="bpe",
        vocab_size=tiny_models.VOCABULARY,
        byte_fallback=True,
        control_symbols=["<end_of_turn>", "<|end|>", "<|endoftext|>"],
        minloglevel=2,
    )
    return model.getvalue()


def quietly(*command):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]


def llama_cpp_logprobs(path):
    """Of TEXT, in several batches, with keys and values left unrounded."""
    output = path.with_suffix(".results")
    options = "--ctx-size 256 --ubatch-size 32 --flash-attn off -ctk f32 -ctv f32 --threads 1"
    quietly("llama-results", "--model", path, "--output", output, "--prompt", TEXT, *options.split())
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    logits = torch.tensor(found["logits"].reshape(len(found["tokens"]), -1))
    return found["tokens"], logits.log_softmax(-1).numpy()


def from_llama_cpp(name, config, file_type, scratch, source):
    """The reference is llama.cpp on its own float32 expansion of the file, where it rounds no activations.

    Its noise is its distance from transformers on the unquantized model, which its 16-bit table for GELU raises.
    """
    folder = tiny_models.write_folder(scratch / f"gguf-{name}", config, tiny_models.seeded_weights(config))
    (folder / "tokenizer.model").write_bytes(train_tokenizer())
    plain, quantized, expanded = folder / "plain.gguf", DATA / f"{name}.gguf", folder / "expanded.gguf"
    options = ["--no-mtp"] * name.startswith("qwen35")
    quietly(sys.executable, "-c", CONVERT, source, folder, "--outtype", "f32", "--outfile", plain, *options)
    quietly("llama-quantize", plain, quantized, file_type, 1)
    quietly("llama-quantize", "--allow-requantize", quantized, expanded, "F32", 1)
    ids, unquantized = llama_cpp_logprobs(plain)
    exact = transformers_logprobs(folder, ids)
    noise = gap(exact, unquantized), gap(exact, transformers_logprobs(folder, ids, torch.bfloat16))
    assert noise[0] < 2e-3, f"llama.cpp and transformers disagree on {name}: {noise[0]}"
    save(f"gguf-{name}", *llama_cpp_logprobs(expanded), *noise, text=TEXT)


def rotary_frequencies(scaling):
    keys = tiny_models.family("llama", "Llama", max_position_embeddings=131072, rope_scaling=scaling)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](transformers.LlamaConfig(**json.loads(json.dumps(keys))))
    return {"config": keys, "frequencies": frequencies.tolist(), "magnitude": magnitude}


def main(source, *only):
    torch.manual_seed(0)
    (DATA / "yarn.json").write_text(json.dumps(list(map(rotary_frequencies, ROPES))) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in tiny_models.CASES.items():
            if name in only or not only:
                from_transformers(name, case, Path(scratch))
        for name, targets in ADAPTED.items():
            if name in only or not only:
                from_peft(name, targets, Path(scratch))
        for name, (config, file_type) in tiny_models.GGUF_CASES.items():
            if name in only or not only:
                from_llama_cpp(name, config, file_type, Path(scratch), source)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
