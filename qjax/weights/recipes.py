"""What `quantization=` can say, and what that means for each of a model's tensors."""

import dataclasses
import fnmatch
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Float

from checkpoints_convert import spec
from pallas_kernels import AnyArray, QuantizedArray, Scheme, quantize, quantize_each
from qjax import checks

# A name, the weights' scheme, or that and the inputs'.
Choice = str | Scheme | tuple[Scheme, Scheme | None] | None
Quantization = Choice | Mapping[str, Choice]

QUANTIZATIONS = {
    "ptpc_fp8": (Scheme(8, "float", "channel"), Scheme(8, "float", "token", dynamic=True)),
    "fp8": (Scheme(8, "float", "tensor"), Scheme(8, "float", "token", dynamic=True)),
    "fp8_block": (Scheme(8, "float", "block", block_size=(128, 128)), Scheme(8, "float", "group", 128, dynamic=True)),
    "w8a8": (Scheme(8, "int", "channel"), Scheme(8, "int", "token", dynamic=True)),
    "w8a16": (Scheme(8, "int", "channel"), None),
    **{f"w{bits}a16": (Scheme(bits, "int", "group", 128), None) for bits in (6, 5, 4, 3, 2)},
}
_NAME = re.compile(rf"({'|'.join(QUANTIZATIONS)})((?:-(?:g[1-9][0-9]{{0,5}}|asym|static|minmax))*)")
_EXPECTED = (
    f"one of {', '.join(map(repr, QUANTIZATIONS))}, which may end in -g64 (any group size), -asym, -static and "
    "-minmax; or a Scheme, or a pair of them for weights and inputs; or a mapping from layer patterns to those or None"
)


class Rounding(NamedTuple):
    """What becomes of one matrix. Its `name` is what the summary calls its source."""

    name: str
    weights: Scheme
    inputs: Scheme | None = None
    search: bool = True

    @property
    def is_static(self) -> bool:
        return self.inputs is not None and not self.inputs.dynamic

    def nearest(self, weight: Float[AnyArray, "N K"], tensor: spec.Tensor) -> QuantizedArray:
        if tensor.kind == "experts":
            return quantize_each(weight, tensor.experts, self.weights, search=self.search)
        return quantize(weight, self.weights, search=self.search)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Patterns, of which the last to match a tensor decides how it is rounded."""

    rules: tuple[tuple[str, Rounding | None], ...]

    @classmethod
    def of(cls, quantization: "Quantization | Recipe") -> "Recipe":
        if isinstance(quantization, Recipe):
            return quantization
        if not isinstance(quantization, Mapping):
            return cls(() if quantization is None else (("*", _rounding("quantization", quantization)),))
        if not all(isinstance(pattern, str) for pattern in quantization):
            raise checks.refusal("quantization's keys", "layer patterns, such as '*' or 'down_proj'", [*quantization])
        return cls(tuple((key, _rounding(f"quantization[{key!r}]", each)) for key, each in quantization.items()))

    @property
    def is_static(self) -> bool:
        return any(rounding is not None and rounding.is_static for _, rounding in self.rules)

    def roundings(self, config: spec.ModelConfig) -> dict[str, Rounding]:
        """By the name of each weight that is rounded. Tied embeddings and their head are one weight."""
        matrices = [
            each for each in (*spec.tensors(config), config.head) if each.multiplies or each.kind == "embedding"
        ]
        matched = [{config.weight_name(each) for each in matrices if _matches(key, each)} for key, _ in self.rules]
        chosen = {name: rounding for (_, rounding), names in zip(self.rules, matched, strict=True) for name in names}
        for (pattern, rounding), names in zip(self.rules, matched, strict=True):
            if not names:
                known = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", each.path) for each in matrices)
                raise ValueError(f"quantization's {pattern!r} matches no layer. This model has {', '.join(known)}.")
            if all(chosen[name] != rounding for name in names):
                tied = " This model's embeddings and head are one matrix." * (
                    names == {config.weight_name(config.head)}
                )
                raise ValueError(
                    f"quantization's {pattern!r} has no effect, since later patterns match all that it does. "
                    f"The last match decides, so put general patterns first.{tied * config.tie_word_embeddings}"
                )
        for name in chosen.keys() - {config.weight_name(each) for each in matrices if each.multiplies}:
            if (table := chosen[name]) is not None and table.inputs is not None:
                raise ValueError(f"quantization gives {name} {table.name}, but embeddings have no inputs to round.")
        return {name: rounding for name, rounding in chosen.items() if rounding is not None}


def floats(weight: Any, name: str, source: str) -> Float[AnyArray, "N K"]:
    if isinstance(weight, QuantizedArray):
        raise ValueError(
            f"quantization= needs a float checkpoint, but {name} is already {source}. "
            "Leave the option out to run the checkpoint as it is."
        )
    return weight


def _matches(pattern: str, tensor: spec.Tensor) -> bool:
    """Embeddings, the head and routers have to be named, since a small error in them goes far."""
    has_wildcard = re.search(r"[*?\[]", pattern.rpartition(".")[2])
    if has_wildcard and (tensor.kind not in ("linear", "experts") or tensor.delicate):
        return False
    return fnmatch.fnmatchcase(f".{tensor.path}", f"*.{pattern}")


def _rounding(option: str, choice: Any) -> Rounding | None:
    if choice is None:
        return None
    try:
        if isinstance(choice, str) and (name := _NAME.fullmatch(choice)):
            return _named(name[1], name[2].split("-")[1:])
        pair = choice if checks.is_list(choice) else (choice, None)
        schemes = [Scheme(**each) if isinstance(each, Mapping) else each for each in pair]  # as JSON has them
        if len(schemes) == 2 and isinstance(schemes[0], Scheme) and isinstance(schemes[1], Scheme | None):
            return _of_schemes(schemes[0], schemes[1])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{option} cannot be {choice!r:.200}: {error}.") from None
    raise checks.refusal(option, _EXPECTED, choice)


def _named(base: str, endings: list[str]) -> Rounding:
    weights, inputs = QUANTIZATIONS[base]
    if len({ending[0] for ending in endings}) < len(endings):
        raise ValueError("it has an ending twice")
    for ending in endings:
        if ending == "asym":
            weights = dataclasses.replace(weights, symmetric=False)
        elif ending == "static":
            if inputs is None:
                raise ValueError(f"{base} does not round its inputs, so they have no scale")
            inputs = Scheme(inputs.bits, inputs.type, "tensor")
        elif ending != "minmax":
            weights = dataclasses.replace(weights, strategy="group", group_size=int(ending[1:]), block_size=None)
    return Rounding("-".join([base, *endings]), weights, inputs, search="minmax" not in endings)


def _of_schemes(weights: Scheme, inputs: Scheme | None) -> Rounding:
    if weights.dynamic or weights.strategy == "token":
        raise ValueError("weights have stored scales, for each 'tensor', 'channel', 'group' or 'block'")
    if inputs is not None and inputs.strategy not in (("token", "group", "tensor") if inputs.dynamic else ("tensor",)):
        raise ValueError("inputs have a dynamic scale for each 'token' or 'group', or a static one for the 'tensor'")
    return Rounding(f"w{weights.bits}a{16 if inputs is None else inputs.bits}", weights, inputs)
