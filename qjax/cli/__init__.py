"""The `qjax` command. JAX is imported only once a command runs, so that `--help` is quick."""

import sys
from typing import Any

import typer

import qjax
from qjax.cli.chatting import chat
from qjax.cli.checkpoints import convert, inspect
from qjax.cli.evaluating import compare, perplexity
from qjax.cli.generating import bench, generate
from qjax.cli.serving import serve

app = typer.Typer(
    help="Run quantized language models in JAX with their weights still packed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, inspect, convert, perplexity, compare, bench):
    app.command()(command)


def main() -> None:
    try:
        _run(sys.argv[1:])
    except Exception as error:
        # Anything else is a fault in qjax, and keeps its traceback.
        if not (isinstance(error, ValueError | OSError | qjax.CheckpointError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        sys.exit(f"Error: {' '.join(str(error).split())}")


def _run(arguments: list[str]) -> None:
    group: Any = typer.main.get_command(app)
    if arguments and arguments[0] in group.commands:
        # Parsing the group's own flags would make typer import pydantic, which triples the time of a command's help.
        group.commands[arguments[0]](arguments[1:], prog_name=f"qjax {arguments[0]}")
    else:
        group(arguments, prog_name="qjax")
