"""`qjax chat`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import qjax
from qjax.cli import flags
from qjax.cli.printing import print_stream
from qjax.cli.text_input import decode, read_text

if TYPE_CHECKING:
    from qjax.llm import LLM

_HELP = "End a line with \\ to go on. /reset starts afresh. Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


def chat(
    source: flags.Source,
    system: Annotated[str | None, Option(help="A system message to start with.")] = None,
    chat_template: flags.ChatTemplate = None,
    chat_template_kwargs: flags.ChatTemplateKwargs = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in an answer; by default, all that fit.")] = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    frequency_penalty: flags.FrequencyPenalty = None,
    stop: flags.Stop = None,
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
    """Talk to a model in the terminal. From a pipe or a file, each line is a turn."""
    load_options, options = flags.split(locals(), "source", "system")
    options["max_tokens"] = max_tokens
    if chat_template is not None:
        options["chat_template"] = read_text(chat_template)
    if chat_template_kwargs is not None:
        options["chat_template_kwargs"] = flags.parse_object("chat_template_kwargs", chat_template_kwargs)
    opening = [] if system is None else [{"role": "system", "content": system}]
    with qjax.load(source, max_num_seqs=1, **load_options) as llm:
        # A stream checks its arguments at once and runs only when read, so a bad flag shows before the first turn.
        llm.stream([*opening, {"role": "user", "content": "?"}], **options)
        _converse(llm, opening, options, interactive=sys.stdin.isatty())


def _converse(llm: "LLM", opening: list[dict[str, str]], options: dict[str, Any], *, interactive: bool) -> None:
    messages = opening
    for text in _turns(_typed_lines() if interactive else _piped_lines()):
        if text in ("/exit", "/quit"):
            return
        if text == "/reset":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            answer = print_stream(llm.stream(asked, **options))
        except (KeyboardInterrupt, ValueError) as error:
            if not interactive:
                raise
            print(f"\n{str(error) or 'Stopped.'} This turn is forgotten, and /reset forgets all.", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def _turns(lines: Iterator[str | None]) -> Iterator[str]:
    """None among the lines abandons the turn that is being typed."""
    begun = ""
    for line in lines:
        if line is None:
            begun = ""
        elif line.endswith("\\"):
            begun += line[:-1] + "\n"
        else:
            text, begun = (begun + line).strip(), ""
            if text:
                yield text
    if begun.strip():
        yield begun.strip()


def _piped_lines() -> Iterator[str]:
    return (decode(line, "standard input").removesuffix("\n") for line in sys.stdin.buffer)


def _typed_lines() -> Iterator[str | None]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and history
    print(_HELP, file=sys.stderr)
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
            yield None
        except EOFError:
            print()
            return
