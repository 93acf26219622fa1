"""`qjax convert` and `qjax inspect`."""

import dataclasses
import json
from typing import Annotated

from typer import Argument, Exit

import qjax
from qjax.cli import flags


def inspect(source: flags.Source, revision: flags.Revision = None, as_json: flags.AsJson = False) -> None:
    """Say whether qjax can run a checkpoint, and its size, without downloading weights."""
    inspection = qjax.inspect(source, revision=revision)
    print(json.dumps(dataclasses.asdict(inspection)) if as_json else inspection)
    if inspection.unsupported:
        raise Exit(1)


def convert(
    source: flags.Source,
    folder: Annotated[str, Argument(help="A new or empty folder, or an earlier save to replace.")],
    as_json: flags.AsJson = False,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KVCacheDtype = None,
    quantization_param_path: flags.ScalesFile = None,
    progress: flags.Progress = None,
) -> None:
    """Save a checkpoint in qjax's own format, still packed."""
    load_options, _ = flags.split(locals(), "source", "folder")
    from qjax.saving import destination
    from qjax.summary import format_bytes

    path = destination(folder)  # refuse before anything is downloaded
    # Nothing runs, so the least cache will do, and no kernel needs its layout.
    with qjax.load(source, max_num_seqs=1, max_model_len=2, backend="xla", **load_options) as llm:
        llm.save(path)
        weight_bytes = llm.summary().weight_bytes
    if as_json:
        print(json.dumps({"folder": str(path), "weight_bytes": weight_bytes}))
    else:
        print(f"Saved {format_bytes(weight_bytes)} of weights to {path}")
