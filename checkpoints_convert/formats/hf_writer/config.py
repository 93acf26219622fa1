"""A `config.json` for a model's specs, found by asking the families' readers.

The specs are said in the keys of every family at once. The first family that reads those as the same model gets the
ones that it looks at.
"""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from checkpoints_convert import spec
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import FAMILIES, read_hf_config
from checkpoints_convert.families.common.family import Family
from checkpoints_convert.families.common.hf import NEUTRAL_VALUES
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.hf_writer.keys import Keys, every_key
from checkpoints_convert.formats.hf_writer.numbers import TOLERANCE
from checkpoints_convert.spec import ModelConfig

# These do not bear on the arithmetic, or the tensors are made to suit them.
_FREE_FIELDS = (
    "model_type",
    "dtype",
    "renamed",
    "extended_context",
    "adds_one",
    "split",
    "qkv_bias",
    "out_bias",
    "bias",
)
# More programs know another name for these.
_PASSED_OVER = ("kimi_k2", "gemma4_unified_text")


def describe(config: ModelConfig, biased: Collection[spec.Tensor]) -> tuple[Keys, ModelConfig]:
    """The keys, and what they read as. `biased` has the tensors whose biases must have a place."""
    keys, reasons = every_key(config, {tensor.role for tensor in biased}), []
    for family in _nearest_first(config.model_type):
        stated = {key: value for key, value in keys.items() if key not in NEUTRAL_VALUES or key in family.defaults}
        stated |= {"architectures": [family.torch_class], "model_type": family.model_type}
        found = _read(stated)
        if (fault := found if isinstance(found, str) else _fault(config, found, biased)) is None:
            needed = _needed(stated, family)
            return needed, read_hf_config(Settings(needed, "config.json"))
        reasons.append(f"as {family.model_type}, {fault}")
    raise ValueError(f"no config.json describes it: {reasons[0]}")


def _nearest_first(model_type: str) -> list[Family]:
    """The text models, by their likeness to a name that may be GGUF's or a multimodal model's."""

    def distance(family: Family) -> tuple[int, int]:
        own, other = (re.sub("_text$|[-_]", "", name) for name in (model_type, family.model_type))
        return -sum(own.startswith(other[:end]) for end in range(len(other) + 1)), len(other)

    texts = (
        each for name, each in FAMILIES.items() if each.torch_class.endswith("CausalLM") and name not in _PASSED_OVER
    )
    return sorted(texts, key=distance)


def _read(keys: Keys) -> ModelConfig | str:
    try:
        return read_hf_config(Settings(keys, "config.json"))
    except CheckpointError as error:
        return str(error)


def _fault(config: ModelConfig, found: ModelConfig, biased: Collection[spec.Tensor]) -> str | None:
    places = {(tensor.layer, tensor.role) for tensor in spec.tensors(found) if tensor.biased}
    lost = (f"{tensor.path} would have no bias" for tensor in biased if (tensor.layer, tensor.role) not in places)
    return next(_differences(config, found, "config"), None) or next(lost, None)


def _differences(ours: Any, found: Any, place: str) -> Iterator[str]:
    if dataclasses.is_dataclass(ours) and type(ours) is type(found):
        for name in (each.name for each in dataclasses.fields(ours) if each.compare and each.name not in _FREE_FIELDS):
            yield from _differences(getattr(ours, name), getattr(found, name), f"{place}.{name}")
    elif isinstance(ours, tuple) and isinstance(found, tuple) and len(ours) == len(found):
        for index, pair in enumerate(zip(ours, found, strict=True)):
            yield from _differences(*pair, f"{place}[{index}]")
    elif ours != found and not (
        float in (type(ours), type(found)) and ours and found and math.isclose(ours, found, rel_tol=TOLERANCE)
    ):
        yield f"{place} would be {found!r:.80}, not {ours!r:.80}"


def _needed(keys: Keys, family: Family) -> Keys:
    """Without the keys that the family ignores, nor those that say nothing: some programs go by their presence."""
    meant = _read(keys)
    idle = [key for key, value in keys.items() if value in (None, [], {"rope_type": "default"})]
    if len(set(keys["layer_types"])) == 1:
        idle.append("layer_types")
    if "rope_theta" in keys:
        idle.append("rope_parameters")
    for key in idle:
        if _read(fewer := {other: value for other, value in keys.items() if other != key}) == meant:
            keys = fewer
    return {key: value for key, value in keys.items() if key in family.defaults or _read(keys | {key: "?"}) != meant}
