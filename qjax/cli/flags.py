"""The flags that several commands share."""

import dataclasses
import json
from typing import Annotated, Any

from typer import Argument, Option

from qjax.cli.groups import Group
from qjax.cli.text_input import read_text

Source = Annotated[str, Argument(help='A Hub id, "repo:Q4_K_M", "repo/file.gguf", a folder or a .gguf file.')]
AsJson = Annotated[bool, Option("--json", help="Print one line of JSON.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Load(Group):
    """The options of `qjax.load`."""

    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None
    tokenizer: Annotated[str | None, Option(help="Another source to take the tokenizer from.")] = None
    adapter: Annotated[str | None, Option(help="A LoRA adapter in PEFT's format: a folder or a Hub id.")] = None
    max_loras: Annotated[int | None, Option(help="The most named adapters at once.")] = None
    max_lora_rank: Annotated[int | None, Option(help="The largest rank of a named adapter.")] = None
    dtype: Annotated[str | None, Option(help="Of the activations: auto, bfloat16, float16 or float32.")] = None
    quantization: Annotated[
        str | None,
        Option(
            help="Quantize a float checkpoint: a name such as w4a16, w5a16-g64, w8a8, fp8, ptpc_fp8 or fp8_block, "
            'or layer patterns as JSON: \'{"*": "w4a16", "lm_head": "w8a16"}\'.'
        ),
    ] = None
    calibration: Annotated[
        str | None, Option(help="A text file, for GPTQ, static input scales and an fp8 cache's scales.")
    ] = None
    kv_cache_dtype: Annotated[str | None, Option(help="auto, model, fp8 (fp8_e4m3) or fp8_e5m2.")] = None
    quantization_param_path: Annotated[str | None, Option(help="A kv_cache_scales.json.")] = None
    max_model_len: Annotated[int | None, Option(help="The most tokens in a prompt and its completion.")] = None
    max_num_seqs: Annotated[int | None, Option(help="The most completions that run at once.")] = None
    kv_cache_bytes: Annotated[int | None, Option(help="The size of the KV cache.")] = None
    enable_prefix_caching: Annotated[
        bool | None, Option(help="Reuse the cached start of an earlier request; on by default.")
    ] = None
    tensor_parallel_size: Annotated[int | None, Option(help="The local devices that share each layer.")] = None
    draft: Annotated[
        str | None, Option(help="Speculative decoding: auto, ngram, or the source of a drafter or a small model.")
    ] = None
    num_speculative_tokens: Annotated[int | None, Option(help="The most drafts in a step.")] = None
    generation_config: Annotated[str | None, Option(help="none ignores the checkpoint's sampling defaults.")] = None
    backend: Annotated[str | None, Option(help="auto, pallas, mma (NVIDIA GPUs since Ampere) or xla.")] = None
    attention_backend: Annotated[str | None, Option(help="auto, pallas, xla or cudnn.")] = None
    enforce_eager: Annotated[
        bool | None, Option("--enforce-eager", help="Run steps without their outer jit, for debugging.")
    ] = None
    progress: Annotated[bool | None, Option(help="By default, shown in a terminal, and always by serve.")] = None

    def given(self) -> dict[str, Any]:
        options = super().given()
        options |= {name: None for name in ("generation_config", "draft") if options.get(name, "").lower() == "none"}
        if self.quantization is not None and "{" in self.quantization:
            options["quantization"] = _parse_object("quantization", self.quantization)
        return options


# Those that only a server has use for.
FOR_SERVING = ("max_num_seqs", "max_loras", "max_lora_rank")
DRAFTS = ("draft", "num_speculative_tokens")
# Those that say what a saved model holds.
STORED = ("revision", "tokenizer", "dtype", "quantization", "calibration", "kv_cache_dtype", "quantization_param_path")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling(Group):
    """The options of `LLM.generate` that choose and end a text."""

    max_tokens: Annotated[
        int | None, Option(help="The most tokens to make; -1 is all that fit. By default 256, or -1 in qjax chat.")
    ] = None
    min_tokens: Annotated[int | None, Option(help="The fewest tokens to make before the text may end.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy. By default, the checkpoint's setting.")] = None
    top_k: Annotated[int | None, Option(help="Keep this many of the likeliest tokens; 0 is off.")] = None
    top_p: Annotated[float | None, Option(help="Keep the tokens that make up this probability; 1 is off.")] = None
    min_p: Annotated[float | None, Option(help="Keep tokens this share as likely as the best; 0 is off.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Scales down tokens already seen; 1 is off.")] = None
    presence_penalty: Annotated[float | None, Option(help="Subtracted from each token already generated.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Subtracted for each time it was generated.")] = None
    logit_bias: Annotated[str | None, Option(help="Added to the logits, as JSON: '{\"13\": -5}'.")] = None
    stop: Annotated[list[str] | None, Option(help="A string that ends the text. May be repeated.")] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="A token that ends the text. May be repeated.")] = None
    ignore_eos: Annotated[bool | None, Option("--ignore-eos", help="Run past the model's end tokens.")] = None
    response_format: Annotated[str | None, Option(help="A JSON schema that the text must follow, as JSON.")] = None
    regex: Annotated[str | None, Option(help="A regular expression that the text must match.")] = None
    choices: Annotated[list[str] | None, Option(help="A text that it may be. Repeat it for each.")] = None
    add_special_tokens: Annotated[bool | None, Option(help="Let the tokenizer add its BOS.")] = None
    skip_special_tokens: Annotated[bool | None, Option(help="Leave control tokens out of the text.")] = None

    def given(self) -> dict[str, Any]:
        options = super().given()
        if self.response_format is not None:
            options["response_format"] = _parse_object("response_format", self.response_format)
        if self.logit_bias is not None:
            try:
                options["logit_bias"] = {int(key): bias for key, bias in json.loads(self.logit_bias).items()}
            except (ValueError, AttributeError, RecursionError):
                raise ValueError(f'logit_bias must be JSON such as {{"13": -5}}, not {self.logit_bias!r}.') from None
        return options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Template(Group):
    """The options of `LLM.chat` that render messages."""

    chat_template: Annotated[
        str | None, Option(help="A file with a Jinja template to use in place of the model's.")
    ] = None
    chat_template_kwargs: Annotated[
        str | None, Option(help="Its variables, as JSON: '{\"enable_thinking\": false}'.")
    ] = None

    def given(self) -> dict[str, Any]:
        options = super().given()
        if self.chat_template is not None:
            options["chat_template"] = read_text(self.chat_template)
        if self.chat_template_kwargs is not None:
            options["chat_template_kwargs"] = _parse_object("chat_template_kwargs", self.chat_template_kwargs)
        return options


def _parse_object(name: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be JSON, and {text!r:.200} is not: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {text!r:.200}.")
    return value
