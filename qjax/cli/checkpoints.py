"""`qjax convert` and `qjax inspect`."""

from typing import Annotated

from typer import Argument, Exit

import qjax
from qjax.cli import flags


def inspect(source: flags.Source, revision: flags.Revision = None) -> None:
    """Say whether qjax can run a checkpoint, and its size, without downloading weights."""
    inspection = qjax.inspect(source, revision=revision)
    print(inspection)
    if inspection.unsupported:
        raise Exit(1)


def convert(
    source: flags.Source,
    folder: Annotated[str, Argument(help="A new or empty folder, or an earlier save to replace.")],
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
        print(f"Saved {format_bytes(llm.summary().weight_bytes)} of weights to {path}")
