"""The `qjax` command. JAX is imported only once a command runs, so that `--help` is quick."""

import contextlib
import difflib
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import qjax
from qjax.cli.chatting import chat
from qjax.cli.checking import check
from qjax.cli.checkpoints import convert, inspect
from qjax.cli.doctor import doctor
from qjax.cli.evaluating import compare, perplexity
from qjax.cli.generating import bench, generate
from qjax.cli.serving import serve

_INTERRUPTED = 130


class _Command(TyperCommand):
    """Refuses a second value for a flag that takes one, where typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            given: list[Any] = self.make_parser(ctx).parse_args(list(args))[2]
        except Exception as error:
            _keep_only_misspellings(error)
            raise
        for flag in dict.fromkeys(given):
            if given.count(flag) > 1 and not (flag.multiple or flag.is_flag):
                raise ValueError(f"{flag.opts[0]} takes one value, and was given {given.count(flag)} times.")
        return super().parse_args(ctx, args)


def _keep_only_misspellings(error: Any) -> None:
    """Of typer's suggestions for an unknown flag. A looser match is more often another program's real option."""
    if getattr(error, "possibilities", None):
        error.possibilities = difflib.get_close_matches(error.option_name, error.possibilities, 1, 0.87)


app = typer.Typer(
    help="Run quantized language models in JAX with their weights still packed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, inspect, convert, check, perplexity, compare, bench, doctor):
    app.command(cls=_Command)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"qjax {qjax.__version__}")
        raise typer.Exit


@app.callback()
def _own_flags(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        try:
            _run(sys.argv[1:])
        finally:
            _flush_output()
    except SystemExit as ending:
        if ending.code == _INTERRUPTED and (compiler := sys.modules.get("qjax.compiling.compiler")):
            compiler.exit_at_once(_INTERRUPTED)
        raise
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


def _flush_output() -> None:
    """Left to Python's exit, output that cannot be written would be reported as an ignored exception."""
    try:
        print(end="", flush=True)
    except OSError:
        with contextlib.suppress(OSError):
            sys.stdout.close()
        raise
