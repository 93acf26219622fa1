"""`qjax perplexity` and `qjax compare`."""

import importlib
import json
from typing import Annotated, Any

from typer import Argument, Option

import qjax
from qjax.cli import flags
from qjax.cli.text_input import read_text

TextFile = Annotated[str, Argument(help="A UTF-8 text of any length. By default, or with -, standard input.")]
Window = Annotated[int | None, Option(min=2, help="The most tokens in context at once. By default, all that fit.")]


def perplexity(
    source: flags.Source,
    file: TextFile = "-",
    window: Window = None,
    as_json: flags.AsJson = False,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    adapter: flags.Adapter = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KVCacheDtype = None,
    quantization_param_path: flags.ScalesFile = None,
    backend: flags.Backend = None,
    progress: flags.Progress = None,
) -> None:
    """Measure how well a model predicts a text."""
    load_options, _ = flags.split(locals())
    text = read_text(file)
    import numpy as np

    from qjax import scoring

    with qjax.load(source, max_num_seqs=1, max_model_len=window, **load_options) as llm:
        token_ids = llm._text_to_score(text, "the text")
        window = min(llm.engine.capacity.max_model_len, len(token_ids))
        parts = scoring.windows(token_ids, window, llm._bos_token_id)
        value = scoring.perplexity(np.concatenate([llm.score(part.token_ids).logprobs[part.skip :] for part in parts]))
    if as_json:
        print(json.dumps({"tokens": len(token_ids), "window": window, "perplexity": value}))
    else:
        print(f"tokens      {scoring.describe_windows(len(token_ids), window)}\nperplexity  {value:.3f}")


def compare(
    a: Annotated[str, Argument(help="The reference: a Hub id or a path.")],
    b: Annotated[str, Argument(help="The model to measure against it, which may have the same source.")],
    file: TextFile = "-",
    window: Window = None,
    plot: Annotated[str | None, Option(help="Draw the figures by position into this .png, .svg or .pdf.")] = None,
    as_json: flags.AsJson = False,
    quantization_a: flags.Quantization = None,
    quantization_b: flags.Quantization = None,
    dtype_a: flags.Dtype = None,
    dtype_b: flags.Dtype = None,
    kv_cache_dtype_a: flags.KVCacheDtype = None,
    kv_cache_dtype_b: flags.KVCacheDtype = None,
    adapter_a: flags.Adapter = None,
    adapter_b: flags.Adapter = None,
    revision_a: flags.Revision = None,
    revision_b: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    backend: flags.Backend = None,
    progress: flags.Progress = None,
) -> None:
    """Measure how far model B's predictions are from model A's."""
    arguments = dict(locals())

    def load(side: str) -> Any:
        load_options, _ = flags.split({name.removesuffix(f"_{side}"): value for name, value in arguments.items()})
        return qjax.load(arguments[side], max_num_seqs=1, max_model_len=window, **load_options)

    if plot is not None:
        try:
            importlib.import_module("qjax.plotting")  # refuse before the slow part
        except ModuleNotFoundError as error:
            raise ValueError(error.msg) from error
    text = read_text(file)
    with load("a") as first, load("b") as second:
        result = qjax.compare(first, second, text)
    names = ("window", "kl_divergence", "top1_agreement", "perplexity_a", "perplexity_b")
    figures = {"tokens": len(result.token_ids), **{name: getattr(result, name) for name in names}}
    print(json.dumps(figures) if as_json else result)
    if plot is not None:
        result.plot(plot)
