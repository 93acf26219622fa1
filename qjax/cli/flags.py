"""The flags that several commands share."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

# A flag that is left out is None and is not passed on, so each default lives in the library alone.
Source = Annotated[str, Argument(help='A Hub id, "repo:Q4_K_M", "repo/file.gguf", a folder or a .gguf file.')]
Tokenizer = Annotated[str | None, Option(help="Another source to take the tokenizer from.")]
AsJson = Annotated[bool, Option("--json", help="Print one line of JSON.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Adapter = Annotated[str | None, Option(help="A LoRA adapter in PEFT's format: a folder or a Hub id.")]
Dtype = Annotated[str | None, Option(help="Of the activations: auto, bfloat16, float16 or float32.")]
Quantization = Annotated[
    str | None, Option(help="Quantize a float checkpoint: w4a16, w8a16, w8a8, fp8, ptpc_fp8 or fp8_block.")
]
KVCacheDtype = Annotated[str | None, Option(help="auto, model, fp8 (fp8_e4m3) or fp8_e5m2.")]
ScalesFile = Annotated[str | None, Option(help="A kv_cache_scales.json.")]
MaxModelLen = Annotated[int | None, Option(help="The most tokens in a prompt and its completion.")]
TensorParallelSize = Annotated[int, Option(help="The local devices among which each layer is shared.")]
KVCacheBytes = Annotated[int | None, Option(help="The size of the KV cache.")]
Backend = Annotated[str | None, Option(help="auto, pallas (Hopper GPUs) or xla.")]
AttentionBackend = Annotated[str | None, Option(help="auto, pallas, xla or cudnn.")]
EnforceEager = Annotated[bool, Option("--enforce-eager", help="Run steps without their outer jit, for debugging.")]
Progress = Annotated[bool | None, Option("--progress/--no-progress", help="By default, shown in a terminal.")]
GenerationConfig = Annotated[str | None, Option(help="none ignores the checkpoint's sampling defaults.")]
ChatTemplate = Annotated[str | None, Option(help="A file with a Jinja template to use in place of the model's.")]
ChatTemplateKwargs = Annotated[str | None, Option(help="Its variables, as JSON: '{\"enable_thinking\": false}'.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. By default, the checkpoint's setting.")]
TopK = Annotated[int | None, Option(help="Keep this many of the likeliest tokens; 0 is off.")]
TopP = Annotated[float | None, Option(help="Keep the tokens that make up this probability; 1 is off.")]
MinP = Annotated[float | None, Option(help="Keep tokens this share as likely as the best; 0 is off.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
RepetitionPenalty = Annotated[float | None, Option(help="Scales down tokens already seen; 1 is off.")]
PresencePenalty = Annotated[float | None, Option(help="Subtracted from each token already generated.")]
FrequencyPenalty = Annotated[float | None, Option(help="Subtracted for each time it was generated.")]
Stop = Annotated[list[str] | None, Option(help="A string that ends the text. May be repeated.")]

_LOAD_OPTIONS = frozenset(
    {
        "revision",
        "tokenizer",
        "adapter",
        "dtype",
        "quantization",
        "kv_cache_dtype",
        "quantization_param_path",
        "max_model_len",
        "max_num_seqs",
        "kv_cache_bytes",
        "generation_config",
        "tensor_parallel_size",
        "backend",
        "attention_backend",
        "enforce_eager",
        "progress",
    }
)


def split(arguments: Mapping[str, Any], *own: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that were given: those of `qjax.load`, and the others apart from the command's `own`."""
    given = {name: value for name, value in arguments.items() if value is not None and name not in own}
    if str(given.get("generation_config")).lower() == "none":
        given["generation_config"] = None
    return {name: given.pop(name) for name in _LOAD_OPTIONS & given.keys()}, given


def parse_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{name} must be JSON, and {text!r} is not: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {text!r}.")
    return value
