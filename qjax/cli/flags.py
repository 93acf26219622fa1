"""The flags that several commands share."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

# A flag that is left out is None and is not passed on, so each default lives in the library alone.
Source = Annotated[str, Argument(help='A Hub id, "repo:Q4_K_M", "repo/file.gguf", a folder or a .gguf file.')]
Tokenizer = Annotated[str | None, Option(help="Another source to take the tokenizer from.")]
AsJson = Annotated[bool, Option("--json", help="Print one line of JSON.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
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

_LOAD_OPTIONS = frozenset(
    {
        "revision",
        "tokenizer",
        "dtype",
        "quantization",
        "kv_cache_dtype",
        "quantization_param_path",
        "max_model_len",
        "kv_cache_bytes",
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
    return {name: given.pop(name) for name in _LOAD_OPTIONS & given.keys()}, given
