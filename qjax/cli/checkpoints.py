"""`qjax convert` and `qjax inspect`."""

import dataclasses
import json
from typing import Annotated, Any

from typer import Argument, Exit, Option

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
    format: Annotated[str, Option(help="qjax, or hf for a Hugging Face folder that other programs open.")] = "qjax",
    dequantize: Annotated[bool, Option("--dequantize", help="Write floats in place of packed weights.")] = False,
    *,
    load: Annotated[flags.Load, Some(only=[*flags.STORED, "adapter", "progress"])],
) -> None:
    """Save a checkpoint, still packed, in qjax's own format or Hugging Face's. An adapter is merged in first."""
    from checkpoints_convert import resolve
    from qjax.summary import format_bytes
    from qjax.weights import ModelOptions
    from qjax.weights.saving import destination

    path = destination(folder, format)  # refuse before anything is downloaded
    # Nothing runs, so no kernel needs its layout.
    options: dict[str, Any] = load.given() | {"max_num_seqs": 1, "backend": "xla"}
    ModelOptions(quantization=options.get("quantization"))  # refuse this early too
    has_adapter = "adapter" in options or resolve(source, options.get("revision")).adapter is not None
    with _merged(source, options) if has_adapter else qjax.load(source, **options) as llm:
        llm.save(path, format=format, dequantize=dequantize)
        is_as_loaded = format == "qjax" and not dequantize
        weight_bytes = llm.summary().weight_bytes if is_as_loaded else qjax.inspect(path).weight_bytes or 0
    if as_json:
        print(json.dumps({"folder": str(path), "weight_bytes": weight_bytes}))
    else:
        print(f"Saved {format_bytes(weight_bytes)} of weights to {path}")


def _merged(source: str, options: dict[str, Any]) -> "qjax.LLM":
    """The options that quantize apply to the merged weights."""
    from checkpoints_convert import load_checkpoint
    from qjax.loading import from_checkpoint
    from qjax.weights.saving import merged_checkpoint

    first = {name: options.pop(name) for name in ("revision", "tokenizer", "adapter") if name in options}
    both = {name: options[name] for name in ("dtype", "max_num_seqs", "backend", "progress") if name in options}
    with qjax.load(source, **first, **both, draft=None) as base:
        stored, merged = load_checkpoint(source, revision=first.get("revision")), merged_checkpoint(base.model)
        checkpoint = dataclasses.replace(merged, generation=stored.generation, open_head=stored.open_head)
        return from_checkpoint(checkpoint, base.tokenizer, **options)
