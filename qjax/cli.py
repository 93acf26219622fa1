"""The `qjax` command. JAX is imported only once a command runs, so that `--help` is quick."""

import json
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Argument, Option

import qjax

app = typer.Typer(
    help="Run quantized language models in JAX with their weights still packed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

# A flag that is left out is None and is not passed on, so each default lives in the library alone.
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Dtype = Annotated[str | None, Option(help="Of the activations: auto, bfloat16, float16 or float32.")]
Quantization = Annotated[str | None, Option(help="Quantize a float checkpoint as it loads: w4a16 or ptpc_fp8.")]
KVCacheDtype = Annotated[str | None, Option(help="auto, model, fp8 (fp8_e4m3) or fp8_e5m2.")]
ScalesFile = Annotated[str | None, Option(help="A kv_cache_scales.json.")]
MaxModelLen = Annotated[int | None, Option(help="The most tokens in a prompt and its completion.")]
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
        "backend",
        "attention_backend",
        "enforce_eager",
        "progress",
    }
)


@app.command()
def generate(
    source: Annotated[str, Argument(help='A Hub id, "repo:Q4_K_M", "repo/file.gguf", a folder or a .gguf file.')],
    prompt: Annotated[str, Argument(help="The text to continue, or - to read it from standard input.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, through the template.")] = False,
    max_tokens: Annotated[int | None, Option(help="The most tokens to generate; 256 by default.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. By default, the checkpoint's setting.")] = None,
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest tokens; 0 is off.")] = None,
    top_p: Annotated[float | None, Option(help="Keep the tokens that make up this probability; 1 is off.")] = None,
    min_p: Annotated[float | None, Option(help="Keep tokens this share as likely as the best; 0 is off.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Scales down tokens already seen; 1 is off.")] = None,
    presence_penalty: Annotated[float | None, Option(help="Subtracted from each token already generated.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="Subtracted for each time it was generated.")] = None,
    logit_bias: Annotated[str | None, Option(help="Added to the logits, as JSON: '{\"13\": -5}'.")] = None,
    stop: Annotated[list[str] | None, Option(help="A string that ends the text. May be repeated.")] = None,
    stop_token_ids: Annotated[list[int] | None, Option(help="A token that ends the text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Run past the model's end tokens.")] = False,
    add_special_tokens: Annotated[bool | None, Option(help="Let the tokenizer add its BOS.")] = None,
    skip_special_tokens: Annotated[bool | None, Option(help="Leave control tokens out of the text.")] = None,
    revision: Revision = None,
    tokenizer: Annotated[str | None, Option(help="Another source to take the tokenizer from.")] = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    kv_cache_dtype: KVCacheDtype = None,
    quantization_param_path: ScalesFile = None,
    max_model_len: MaxModelLen = None,
    kv_cache_bytes: KVCacheBytes = None,
    generation_config: Annotated[str, Option(help="none ignores the checkpoint's sampling defaults.")] = "auto",
    backend: Backend = None,
    attention_backend: AttentionBackend = None,
    enforce_eager: EnforceEager = False,
    progress: Progress = None,
) -> None:
    """Continue a prompt, printing the text as it is made."""
    load_options, options = _split(locals(), "source", "prompt", "chat", "generation_config")
    load_options["generation_config"] = None if generation_config.lower() == "none" else generation_config
    if logit_bias is not None:
        options["logit_bias"] = _parse_logit_bias(logit_bias)
    text = sys.stdin.read() if prompt == "-" else prompt
    with qjax.load(source, max_num_seqs=1, **load_options) as llm:
        for piece in llm.stream([{"role": "user", "content": text}] if chat else text, **options):
            print(piece.text, end="", flush=True)
    print()


@app.command()
def bench(
    source: Annotated[
        str,
        Argument(
            help="A checkpoint, or a shape: llama-3-8b, llama-3-70b, llama-3.2-1b, qwen2.5-7b, smollm2-135m or tiny."
        ),
    ],
    format: Annotated[
        str | None,
        Option(help="A shape's random weights: bf16, w4a16, w8a16, w8a8, fp8, fp8_block, q4_k_m, iq4_xs or q8_0."),
    ] = None,
    batch_size: Annotated[int | None, Option(help="Prompts decoded together; 1 by default.")] = None,
    input_len: Annotated[int | None, Option(help="Tokens in each of them; 128 by default.")] = None,
    output_len: Annotated[int | None, Option(help="Tokens generated for each; 128 by default.")] = None,
    prefill_len: Annotated[int | None, Option(help="Tokens in the prefill run; 2048 by default, 0 for none.")] = None,
    temperature: Annotated[float | None, Option(help="0, the default, is greedy.")] = None,
    repeats: Annotated[int | None, Option(help="Timed runs to take the median of; 3 by default.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON.")] = False,
    revision: Revision = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    kv_cache_dtype: KVCacheDtype = None,
    quantization_param_path: ScalesFile = None,
    max_model_len: MaxModelLen = None,
    kv_cache_bytes: KVCacheBytes = None,
    backend: Backend = None,
    attention_backend: AttentionBackend = None,
    enforce_eager: EnforceEager = False,
    progress: Progress = None,
) -> None:
    """Measure tokens per second, compile time and memory."""
    load_options, workload = _split(locals(), "source", "format", "as_json")
    from qjax.bench import Workload, run

    report = run(source, format, Workload(**workload), **load_options)
    print(report.to_json() if as_json else report)


def main() -> None:
    try:
        app(prog_name="qjax")
    except Exception as error:
        # Anything else is a fault in qjax, and keeps its traceback.
        if not (isinstance(error, ValueError | qjax.CheckpointError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        sys.exit(f"Error: {' '.join(str(error).split())}")


def _split(arguments: Mapping[str, Any], *own: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that were given: those of `qjax.load`, and the others apart from the command's `own`."""
    given = {name: value for name, value in arguments.items() if value is not None and name not in own}
    return {name: given.pop(name) for name in _LOAD_OPTIONS & given.keys()}, given


def _parse_logit_bias(text: str) -> dict[int, float]:
    try:
        return {int(token_id): bias for token_id, bias in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise ValueError(f'logit_bias must be JSON such as {{"13": -5}}, not {text!r}.') from None
