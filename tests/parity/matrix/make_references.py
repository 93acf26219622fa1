"""Greedy outputs of `transformers`, with qjax's roundings done in plain PyTorch. It imports nothing of qjax.

`python -m tests.parity.matrix.make_references [NAME...]` rewrites tests/data/references. It needs torch, transformers,
accelerate and compressed-tensors.
"""

import functools
import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.parity.matrix.prompts import TEXTS

DATA = Path(__file__).resolve().parents[2] / "data"
TOP = 10
ALL = None  # a side of a block that spans the matrix
# The codes, the block of weights that share a scale, and that of inputs if they are rounded.
QUANTIZATIONS = {
    "ptpc_fp8": ("fp8", (1, ALL), (1, ALL)),
    "fp8": ("fp8", (ALL, ALL), (1, ALL)),
    "fp8_block": ("fp8", (128, 128), (1, 128)),
    "w8a8": ("int8", (1, ALL), (1, ALL)),
    "w8a16": ("int8", (1, ALL), None),
    "w4a16": ("int4", (1, 128), None),
}
CODE_RANGES = {"fp8": (-448, 448), "int8": (-128, 127), "int4": (-8, 7)}
CACHES = {"model": None, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Sound implementations differ in their last bits, and then round values near a tie differently. Runs with
# every value shaken by this much before it is rounded measure what that does to the result.
JITTER, JITTER_RUNS = 1e-5, 4
LEAST_TOLERANCE = 2e-4


def shaken(x, jitter):
    return x * (1 + jitter * torch.randn_like(x)) if jitter else x


def rounded(x, codes, block, jitter):
    matrix = x.float().reshape(-1, x.shape[-1])
    (height, width), (low, high) = matrix.shape, CODE_RANGES[codes]
    rows, columns = block[0] or height, block[1] or width
    padded = torch.nn.functional.pad(matrix, (0, -width % columns, 0, -height % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / ((high - low) / 2)
    steps = shaken(blocks / scale, jitter).clamp(low, high)
    steps = steps.to(torch.float8_e4m3fn).float() if codes == "fp8" else steps.round()
    return (steps * scale).reshape(padded.shape)[:height, :width].reshape(x.shape).to(x.dtype)


class RoundingCache(transformers.DynamicCache):
    def __init__(self, storage, jitter):
        super().__init__()
        self.storage, self.jitter = storage, jitter

    def update(self, keys, values, *arguments, **options):
        if self.storage is not None:
            limit = torch.finfo(self.storage).max
            keys, values = (
                shaken(x.float(), self.jitter).clamp(-limit, limit).to(self.storage).to(x.dtype) for x in (keys, values)
            )
        return super().update(keys, values, *arguments, **options)


class Model:
    def __init__(self, source, quantization, cache, dtype, jitter=0.0):
        self.new_cache = functools.partial(RoundingCache, CACHES[cache], jitter)
        # Weights are rounded from their stored values, so only after that are they cast.
        load_as = "float32" if quantization else dtype
        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=load_as)
        if quantization:
            codes, weights, inputs = QUANTIZATIONS[quantization]
            for name, layer in self.model.named_modules():
                if isinstance(layer, torch.nn.Linear) and name != "lm_head":
                    layer.weight.copy_(rounded(layer.weight, codes, weights, jitter))
                    if inputs:
                        layer.register_forward_pre_hook(lambda _, x: rounded(x[0], codes, inputs, jitter))
            for parameter in self.model.parameters():  # not the buffers, which hold RoPE's frequencies
                parameter.data = parameter.data.to(getattr(torch, dtype))

    def logprobs(self, token_ids):
        return self.model(token_ids, past_key_values=self.new_cache()).logits.float().log_softmax(-1)

    def continued(self, prompt, length):
        """Runs past end tokens, and reads no generation config."""
        token_ids, unseen, cache = list(prompt), prompt, self.new_cache()
        while len(token_ids) < length:
            unseen = [int(self.model(torch.tensor([unseen]), past_key_values=cache).logits[0, -1].argmax())]
            token_ids += unseen
        return token_ids


@torch.no_grad()
def make_reference(source, *, max_tokens, dtype="float32", quantization=None, cache="model"):
    """Arrays laid out as the zoo's, and tolerances of twice the reference's own noise in each precision."""
    torch.manual_seed(0)
    build = functools.partial(Model, source, quantization, cache)
    model, prompts = build(dtype), transformers.AutoTokenizer.from_pretrained(source)(TEXTS)["input_ids"]
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    input_ids = torch.tensor([model.continued(prompt, lengths.max() + max_tokens) for prompt in prompts])
    top_logprobs, top_ids = model.logprobs(input_ids).topk(TOP)
    generated = torch.arange(input_ids.shape[1]) >= lengths[:, None] - 1

    def tolerance(other_dtype):
        runs = (build(other_dtype, JITTER).logprobs(input_ids) for _ in range(JITTER_RUNS if quantization else 1))
        noise = max(float((run.gather(-1, top_ids) - top_logprobs)[generated].abs().mean()) for run in runs)
        return max(2 * noise, LEAST_TOLERANCE)

    in_float32 = tolerance("float32")
    return {
        "input_ids": input_ids.int().numpy(),
        "prompt_lengths": lengths.int().numpy(),
        "top_ids": top_ids.int().numpy(),
        "top_logprobs": top_logprobs.numpy(),
        "tolerance_float32": in_float32,
        # A reference in bfloat16 repeats itself exactly, so its distance from float32 is its noise.
        "tolerance_bf16": in_float32 if dtype == "bfloat16" else tolerance("bfloat16"),
    }


def recipes():
    yield "w8a8", DATA / "zoo/ct-w8a8-dynamic-channel", {"max_tokens": 32, "dtype": "bfloat16"}
    for quantization, cache in itertools.product(QUANTIZATIONS, CACHES):
        options = {"max_tokens": 16, "quantization": quantization, "cache": cache}
        yield f"opt-{quantization}-{cache}", DATA / "zoo/base-opt", options
    for quantization in (None, *QUANTIZATIONS):
        options = {"max_tokens": 32, "quantization": quantization}
        yield f"smollm2-{quantization or 'float'}", "HuggingFaceTB/SmolLM2-135M-Instruct", options


def main(prefixes):
    transformers.logging.disable_progress_bar()
    for name, source, options in recipes():
        if name.startswith(prefixes or ""):
            reference = make_reference(source, **options)
            np.savez_compressed(DATA / "references" / f"{name}.npz", **reference)
            print(name, *(f"{key}={reference[key]:.2g}" for key in ("tolerance_float32", "tolerance_bf16")), flush=True)


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
