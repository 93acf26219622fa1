"""`qjax check`."""

import json
import math
from typing import Annotated

from typer import Exit, Option

from qjax.cli import flags
from qjax.cli.groups import Some, with_groups

_STATUSES = {"pass": 0, "fail": 1, "unknown": 2}
_OF_THE_MODEL = (*flags.STORED, "adapter", "tensor_parallel_size", "backend", "attention_backend", "progress")


@with_groups
def check(
    source: flags.Source,
    against: Annotated[str, Option(help="transformers, or the URL of an OpenAI-style server.")] = "transformers",
    against_dtype: Annotated[
        str | None, Option(help="How that computes: by default, float32 for transformers and bfloat16 for a server.")
    ] = None,
    original: Annotated[str | None, Option(help="What transformers opens in place of SOURCE.")] = None,
    served_model_name: Annotated[
        str | None, Option(help="Which of the server's models. By default, its first.")
    ] = None,
    api_key: Annotated[str | None, Option(help="The server's key.")] = None,
    tokens: Annotated[int | None, Option(help="Of the long text. By default, 1024, or well past a window.")] = None,
    as_json: flags.AsJson = False,
    *,
    load: Annotated[flags.Load, Some(only=_OF_THE_MODEL)],
) -> None:
    """Check a model against another implementation. The status is 0 to pass, 1 to fail and 2 if that cannot judge."""
    from qjax.evaluation.checking.judging import judge

    verdict = judge(
        source,
        against=against,
        against_dtype=against_dtype,
        original=original,
        served_model_name=served_model_name,
        api_key=api_key,
        tokens=tokens,
        **load.given(),
    )
    gaps = {
        name: {key: value if math.isfinite(value) else None for key, value in gap._asdict().items()}
        for name, gap in verdict.gaps.items()
    }
    print(json.dumps(vars(verdict) | {"gaps": gaps}) if as_json else verdict)
    raise Exit(_STATUSES[verdict.outcome])
