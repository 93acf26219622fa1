"""`qjax generate` and `qjax bench`."""

import json
from typing import Annotated

from typer import Argument, Option

import qjax
from qjax.cli import flags
from qjax.cli.printing import print_stream
from qjax.cli.text_input import read_text

_JSON_FIELDS = ("text", "reasoning", "finish_reason", "token_ids", "prompt_token_ids", "logprobs")


def generate(
    source: flags.Source,
    prompt: Annotated[str | None, Argument(help="The text to continue. By default, or with -, standard input.")] = None,
    file: Annotated[str | None, Option(help="Read the prompt from this UTF-8 file.")] = None,
    as_json: flags.AsJson = False,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message, through the template.")] = False,
    chat_template: flags.ChatTemplate = None,
    chat_template_kwargs: flags.ChatTemplateKwargs = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens to generate; 256 by default.")] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    frequency_penalty: flags.FrequencyPenalty = None,
    logit_bias: Annotated[str | None, Option(help="Added to the logits, as JSON: '{\"13\": -5}'.")] = None,
    stop: flags.Stop = None,
    stop_token_ids: Annotated[list[int] | None, Option(help="A token that ends the text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Run past the model's end tokens.")] = False,
    logprobs: Annotated[int | None, Option(help="With --json, report this many of the likeliest tokens.")] = None,
    response_format: Annotated[str | None, Option(help="A JSON schema that the text must follow, as JSON.")] = None,
    add_special_tokens: Annotated[bool | None, Option(help="Let the tokenizer add its BOS.")] = None,
    skip_special_tokens: Annotated[bool | None, Option(help="Leave control tokens out of the text.")] = None,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    adapter: flags.Adapter = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KVCacheDtype = None,
    quantization_param_path: flags.ScalesFile = None,
    max_model_len: flags.MaxModelLen = None,
    kv_cache_bytes: flags.KVCacheBytes = None,
    tensor_parallel_size: flags.TensorParallelSize = 1,
    generation_config: flags.GenerationConfig = None,
    backend: flags.Backend = None,
    attention_backend: flags.AttentionBackend = None,
    enforce_eager: flags.EnforceEager = False,
    progress: flags.Progress = None,
) -> None:
    """Continue a prompt, printing the text as it is made."""
    load_options, options = flags.split(locals(), "source", "prompt", "file", "as_json", "chat")
    if prompt is not None and file is not None:
        raise ValueError("Give the prompt or --file, not both.")
    if logprobs is not None and not as_json:
        raise ValueError("--logprobs needs --json.")
    if not chat and (chat_template is not None or chat_template_kwargs is not None):
        raise ValueError("--chat-template and --chat-template-kwargs need --chat.")
    if chat_template is not None:
        options["chat_template"] = read_text(chat_template)
    for name in {"chat_template_kwargs", "response_format"} & options.keys():
        options[name] = flags.parse_object(name, options[name])
    if logit_bias is not None:
        options["logit_bias"] = _parse_logit_bias(logit_bias)
    text = read_text(file or "-") if prompt is None or prompt == "-" else prompt
    messages = [{"role": "user", "content": text}]
    with qjax.load(source, max_num_seqs=1, **load_options) as llm:
        if as_json:
            out = llm.chat(messages, **options) if chat else llm.generate(text, **options)
            print(json.dumps({name: getattr(out, name) for name in _JSON_FIELDS}))
        else:
            print_stream(llm.stream(messages if chat else text, **options))


def bench(
    source: Annotated[
        str,
        Argument(
            help="A checkpoint, or a shape: llama-3-8b, llama-3-70b, llama-3.2-1b, qwen2.5-7b, qwen3-30b-a3b, "
            "gemma-3-12b, smollm2-135m or tiny."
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
    adapter: flags.Adapter = None,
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
