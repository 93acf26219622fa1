"""`qjax generate` and `qjax bench`."""

import json
import sys
from typing import Annotated

from typer import Argument, Option

import qjax
from qjax.cli import flags


def generate(
    source: flags.Source,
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
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KVCacheDtype = None,
    quantization_param_path: flags.ScalesFile = None,
    max_model_len: flags.MaxModelLen = None,
    kv_cache_bytes: flags.KVCacheBytes = None,
    tensor_parallel_size: flags.TensorParallelSize = 1,
    generation_config: Annotated[str, Option(help="none ignores the checkpoint's sampling defaults.")] = "auto",
    backend: flags.Backend = None,
    attention_backend: flags.AttentionBackend = None,
    enforce_eager: flags.EnforceEager = False,
    progress: flags.Progress = None,
) -> None:
    """Continue a prompt, printing the text as it is made."""
    load_options, options = flags.split(locals(), "source", "prompt", "chat", "generation_config")
    load_options["generation_config"] = None if generation_config.lower() == "none" else generation_config
    if logit_bias is not None:
        options["logit_bias"] = _parse_logit_bias(logit_bias)
    text = sys.stdin.read() if prompt == "-" else prompt
    with qjax.load(source, max_num_seqs=1, **load_options) as llm:
        for piece in llm.stream([{"role": "user", "content": text}] if chat else text, **options):
            print(piece.text, end="", flush=True)
    print()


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
    as_json: flags.AsJson = False,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KVCacheDtype = None,
    quantization_param_path: flags.ScalesFile = None,
    max_model_len: flags.MaxModelLen = None,
    kv_cache_bytes: flags.KVCacheBytes = None,
    tensor_parallel_size: flags.TensorParallelSize = 1,
    backend: flags.Backend = None,
    attention_backend: flags.AttentionBackend = None,
    enforce_eager: flags.EnforceEager = False,
    progress: flags.Progress = None,
) -> None:
    """Measure tokens per second, compile time and memory."""
    load_options, workload = flags.split(locals(), "source", "format", "as_json")
    from qjax.bench import Workload, run

    report = run(source, format, Workload(**workload), **load_options)
    print(report.to_json() if as_json else report)


def _parse_logit_bias(text: str) -> dict[int, float]:
    try:
        return {int(token_id): bias for token_id, bias in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise ValueError(f'logit_bias must be JSON such as {{"13": -5}}, not {text!r}.') from None
