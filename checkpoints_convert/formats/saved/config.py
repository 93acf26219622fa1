"""The model's specs and cache scales, to and from the manifest. A spec's fields and their types are its format."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal

import numpy as np

from checkpoints_convert.checkpoint import KVScales
from checkpoints_convert.files.settings import Settings, is_index, is_number, is_positive, list_of
from checkpoints_convert.spec import MOST_LAYERS, Index, LayerSpec, ModelConfig, tensors

_READERS: dict[Any, Any] = {
    bool: Settings.flag,
    int: Settings.count,
    float: Settings.positive,
    str: Settings.text,
    Index: lambda entry, key: entry.checked(key, is_index, "an integer, 0 or more"),
    tuple[float, ...]: lambda entry, key: tuple(entry.checked(key, list_of(is_number), "a list of numbers")),
}
_hints = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


def write_config(config: ModelConfig) -> dict[str, Any]:
    """The manifest's sections. Each distinct layer is written once."""
    distinct = list(dict.fromkeys(config.layers))
    roles = {"layers", "lm_head", *dict(config.renamed), *(tensor.role for tensor in tensors(config))}
    return {
        "config": _plain(config, skip="renamed") | {"layers": [distinct.index(layer) for layer in config.layers]},
        "layers": {str(index): _plain(layer) for index, layer in enumerate(distinct)},
        "names": {role: name for role, name in config.names.items() if role in roles},
    }


def read_config(manifest: Settings) -> ModelConfig:
    entry, listed, names = (manifest.section(key) for key in ("config", "layers", "names"))
    distinct = {key: _read_spec(listed.section(key), LayerSpec) for key in listed.values}
    are_layers = list_of(lambda n: str(n) in distinct, range(1, MOST_LAYERS + 1))
    order = entry.checked("layers", are_layers, f"a list of up to {MOST_LAYERS} of the manifest's layers")
    config = _read_spec(entry, ModelConfig, layers=tuple(distinct[str(n)] for n in order), renamed=())
    return config.named({role: names.text(role) for role in names.values})


def _plain(spec: Any, skip: str = "") -> Any:
    if not dataclasses.is_dataclass(spec):
        return spec
    fields = (each.name for each in dataclasses.fields(spec) if each.compare and each.name != skip)
    return {"kind": type(spec).__name__, **{name: _plain(getattr(spec, name)) for name in fields}}


def _read_spec(entry: Settings, *kinds: type, **given: Any) -> Any:
    """A field that came after the save takes its default. One that came after this release is refused."""
    by_name = {kind.__name__: kind for kind in kinds}
    kind = by_name[entry.choice("kind", tuple(by_name))]
    fields = [each for each in dataclasses.fields(kind) if each.compare]
    entry.refuse_unknown({"kind", *(each.name for each in fields)})
    for each in fields:
        if each.name not in given and (each.name in entry or each.default is dataclasses.MISSING):
            given[each.name] = _read_field(entry, each.name, _hints(kind)[each.name])
    with entry.blamed():
        return kind(**given)


def _read_field(entry: Settings, key: str, hint: Any) -> Any:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    options = [each for each in (typing.get_args(hint) if is_union else [hint]) if each is not types.NoneType]
    if dataclasses.is_dataclass(options[0]):
        return _read_spec(entry.section(key), *options)
    if typing.get_origin(options[0]) is Literal:
        return entry.choice(key, typing.get_args(options[0]))
    return _READERS[options[0]](entry, key)


def write_kv_scales(scales: KVScales | None) -> dict[str, Any] | None:
    return None if scales is None else {"k": scales.k.tolist(), "v": scales.v.tolist()}


def read_kv_scales(entry: Settings, config: ModelConfig) -> KVScales | None:
    layers, heads = config.num_hidden_layers, config.num_key_value_heads
    is_table = list_of(list_of(is_positive, [heads]), [layers])

    def table(key: str) -> np.ndarray:
        return np.array(entry.checked(key, is_table, f"{layers} lists of {heads} positive numbers"), np.float32)

    return KVScales(table("k"), table("v")) if entry else None
