"""`qjax serve`."""

import dataclasses
import gc
import importlib.util
import ipaddress
import logging
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Option

from qjax.cli import flags
from qjax.cli.groups import Group, with_groups
from qjax.server.limits import Limits

_EXTRA = ("fastapi", "uvicorn", "prometheus_client")
# The room for adapters that clients load, unless --max-loras and --max-lora-rank say otherwise.
_SPARE_LORAS, _SPARE_RANK = 4, 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Limits(Group):
    max_body_bytes: Annotated[int, Option(min=1, help="A larger request gets 413.")] = Limits.max_body_bytes
    max_answer_entries: Annotated[
        int, Option(min=1, help="The most echoed tokens and log-probabilities in an answer.")
    ] = Limits.max_answer_entries
    max_queue_length: Annotated[
        int, Option(min=0, help="Completions that may wait, beyond --max-num-seqs. More get 429.")
    ] = Limits.max_queue_length
    stall_timeout: Annotated[
        float,
        Option(min=0.1, max=86400, help="Seconds after which a client that stopped sending or reading is dropped."),
    ] = Limits.stall_timeout
    drain_timeout: Annotated[
        float, Option(min=0, max=86400, help="Seconds that requests have to finish after SIGTERM or Ctrl-C.")
    ] = Limits.drain_timeout


@with_groups
def serve(
    source: flags.Source,
    host: Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(help="A key that clients must send. May be repeated. By default, $QJAX_API_KEY.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="A site whose pages may use the server, or *. May be repeated.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, Option(help="A public name of this server, or *. May be repeated.")
    ] = None,
    share_prefixes: Annotated[
        bool, Option("--share-prefixes", help="Let clients reuse, and so detect, each other's prompts.")
    ] = False,
    served_model_name: Annotated[str | None, Option(help="The name that clients use; by default the source.")] = None,
    lora_modules: Annotated[
        list[str] | None,
        Option(help="NAME=SOURCE: a LoRA adapter that clients choose as their model. May be repeated."),
    ] = None,
    lora_folder: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="Let clients load adapters from this folder, and unload any."),
    ] = None,
    warmup: Annotated[bool, Option(help="Compile before serving, so that no request waits for it.")] = True,
    log_requests: Annotated[bool, Option(help="Write a line for each request to standard error.")] = True,
    *,
    template: flags.Template,
    limits: _Limits,
    load: flags.Load,
) -> None:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs, until SIGTERM or Ctrl-C."""
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ValueError(f'qjax serve needs {", ".join(missing)}. In qjax\'s folder, run: pip install ".[serve]"')
    from qjax.server import browsers, log_output, running
    from qjax.server.clients import Clients

    clients = Clients(api_keys=_read_keys(api_key), share_prefixes=share_prefixes)
    origins = [browsers.read_origin(each) for each in _listed(allowed_origins)]
    hosts = [host.lower(), *map(browsers.read_host, _listed(allowed_hosts))]
    template_options, load_options = template.given(), {"progress": True} | load.given()
    name = served_model_name or source
    adapters = _read_adapters(lora_modules or [], name)
    with running.bind(host, port) as listener:
        from qjax.loading import load_for_serving
        from qjax.server.app import create_app

        is_exposed = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        sites = browsers.Sites(origins=origins, hosts=hosts, is_exposed=is_exposed)
        with load_for_serving(source, **_room_for(adapters, lora_folder) | load_options) as llm:
            for adapter_name, adapter_source in adapters.items():
                llm.add_adapter(adapter_name, adapter_source)
            if warmup:
                if load_options["progress"]:
                    print("Compiling before serving. --no-warmup skips this.", file=sys.stderr, flush=True)
                llm.warmup()
            bounds = Limits(**limits.given())
            app = create_app(
                llm, name, bounds, clients=clients, sites=sites, lora_folder=lora_folder, **template_options
            )
            gc.freeze()  # Or each full collection stops every request to walk JAX's objects.
            with log_output.to_standard_error(logging.INFO if log_requests else logging.WARNING):
                running.make_server(app, bounds).run([listener])


def _read_adapters(modules: list[str], model_name: str) -> dict[str, str]:
    adapters = {}
    for module in modules:
        name, _, source = module.partition("=")
        if not (name and source):
            raise ValueError(f"--lora-modules takes NAME=SOURCE, such as sql=my-adapter, not {module!r}.")
        if name == model_name or name in adapters:
            raise ValueError(f"--lora-modules cannot use the name {name!r}, which the model or another adapter has.")
        adapters[name] = source
    return adapters


def _room_for(adapters: Mapping[str, str], folder: Path | None) -> dict[str, int]:
    """It must be known before the KV cache takes the free memory. A bad adapter thus shows before the model loads."""
    from checkpoints_convert import read_adapter

    count, ranks = (len(adapters), []) if folder is None else (len(adapters) + _SPARE_LORAS, [_SPARE_RANK])
    ranks += [len(change.a) for source in adapters.values() for change in read_adapter(source).changes.values()]
    return {"max_loras": count, "max_lora_rank": max(ranks, default=1)} if count else {}


def _read_keys(given: list[str] | None) -> list[str]:
    if not given and (inherited := os.environ.get("QJAX_API_KEY")):
        given = inherited.split(" ")
    if not all(re.fullmatch("[!-~]+", key) for key in given or ()):
        raise ValueError("Each --api-key, or key in QJAX_API_KEY, must be one or more visible ASCII characters.")
    return given or []


def _listed(values: list[str] | None) -> list[str]:
    """One value may hold several: between commas, or as the JSON list that vLLM takes."""
    unwrapped = (re.sub(r'^\s*\[\s*(".*")?\s*]\s*$', r"\1", value) for value in values or ())
    return [each for value in unwrapped for each in re.findall(r'[^\s,"]+', value)]
