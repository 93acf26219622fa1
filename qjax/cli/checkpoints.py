"""`qjax convert` and `qjax inspect`."""

import dataclasses
import json
from typing import Annotated

from typer import Argument, Exit

import qjax
from qjax.cli import flags
from qjax.cli.groups import Some, with_groups


@with_groups
def inspect(
    source: flags.Source, as_json: flags.AsJson = False, *, load: Annotated[flags.Load, Some(only=["revision"])]
) -> None:
    """Say whether qjax can run a checkpoint, and its size, without downloading weights."""
    inspection = qjax.inspect(source, **load.given())
    print(json.dumps(dataclasses.asdict(inspection)) if as_json else inspection)
    if inspection.unsupported:
        raise Exit(1)


@with_groups
def convert(
    source: flags.Source,
    folder: Annotated[str, Argument(help="A new or empty folder, or an earlier save to replace.")],
    as_json: flags.AsJson = False,
    *,
    load: Annotated[flags.Load, Some(only=[*flags.STORED, "progress"])],
) -> None:
    """Save a checkpoint in qjax's own format, still packed."""
    from qjax.summary import format_bytes
    from qjax.weights.saving import destination

    path = destination(folder)  # refuse before anything is downloaded
    # Nothing runs, so no kernel needs its layout.
    with qjax.load(source, max_num_seqs=1, backend="xla", **load.given()) as llm:
        llm.save(path)
        weight_bytes = llm.summary().weight_bytes
    if as_json:
        print(json.dumps({"folder": str(path), "weight_bytes": weight_bytes}))
    else:
        print(f"Saved {format_bytes(weight_bytes)} of weights to {path}")
