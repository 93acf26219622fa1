"""`qjax chat`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import qjax
from qjax.cli import flags
from qjax.cli.groups import Some, with_groups
from qjax.cli.printing import print_stream
from qjax.cli.text_input import decode

if TYPE_CHECKING:
    from qjax.llm import LLM

_HELP = "End a line with \\ to go on. /reset starts afresh. Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


@with_groups
def chat(
    source: flags.Source,
    system: Annotated[str | None, Option(help="A system message to start with.")] = None,
    *,
    template: flags.Template,
    sampling: flags.Sampling,
    load: Annotated[flags.Load, Some(without=flags.FOR_SERVING)],
) -> None:
    """Talk to a model in the terminal. From a pipe or a file, each line is a turn."""
    options: dict[str, Any] = {"max_tokens": None} | sampling.given() | template.given()
    opening = [] if system is None else [{"role": "system", "content": system}]
    with qjax.load(source, max_num_seqs=1, **load.given()) as llm:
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
