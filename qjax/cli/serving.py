"""`qjax serve`."""

import importlib.util
from typing import Annotated

from typer import Option

from qjax.cli import flags
from qjax.cli.text_input import read_text
from qjax.server.limits import Limits

_EXTRA = ("fastapi", "uvicorn", "prometheus_client")


def serve(
    source: flags.Source,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="QJAX_API_KEY", help="A key that clients must send.")] = None,
    served_model_name: Annotated[str | None, Option(help="The name that clients use; by default the source.")] = None,
    chat_template: flags.ChatTemplate = None,
    warmup: Annotated[bool, Option("--warmup", help="Compile every shape of step before serving.")] = False,
    max_body_bytes: Annotated[int, Option(min=1, help="A larger request gets 413.")] = Limits.max_body_bytes,
    max_queue_length: Annotated[
        int, Option(min=0, help="Completions that may wait, beyond --max-num-seqs. More get 429.")
    ] = Limits.max_queue_length,
    stall_timeout: Annotated[
        float, Option(min=0.1, max=86400, help="Seconds after which a client that stopped reading is dropped.")
    ] = Limits.stall_timeout,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    adapter: flags.Adapter = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    kv_cache_dtype: flags.KVCacheDtype = None,
    quantization_param_path: flags.ScalesFile = None,
    max_model_len: flags.MaxModelLen = None,
    max_num_seqs: Annotated[int | None, Option(help="The most completions that run at once.")] = None,
    kv_cache_bytes: flags.KVCacheBytes = None,
    tensor_parallel_size: flags.TensorParallelSize = 1,
    generation_config: flags.GenerationConfig = None,
    backend: flags.Backend = None,
    attention_backend: flags.AttentionBackend = None,
    enforce_eager: flags.EnforceEager = False,
    progress: flags.Progress = None,
) -> None:
    """Serve a model over OpenAI's HTTP API, until SIGTERM or Ctrl-C."""
    load_options, _ = flags.split(locals())
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ValueError(f'qjax serve needs {", ".join(missing)}. In qjax\'s folder, run: pip install ".[serve]"')
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise ValueError("--api-key must be one or more visible ASCII characters.")
    template = None if chat_template is None else read_text(chat_template)
    limits = Limits(max_body_bytes=max_body_bytes, max_queue_length=max_queue_length, stall_timeout=stall_timeout)
    from qjax.server import running

    with running.bind(host, port) as listener:
        from qjax.loading import load_for_serving
        from qjax.server.app import create_app

        with load_for_serving(source, **load_options) as llm:
            if warmup:
                llm.warmup()
            app = create_app(llm, served_model_name or source, limits, api_key=api_key, chat_template=template)
            running.make_server(app, stall_timeout).run([listener])
