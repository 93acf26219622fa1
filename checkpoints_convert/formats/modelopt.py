"""ModelOpt's files, described in config.json or under `quantization` in hf_quant_config.json."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.scales import read_divisor
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.formats.common import descriptive_keys
from checkpoints_convert.formats.common.module_rules import ByModule
from checkpoints_convert.formats.common.stored_codes import NVFP4_INPUTS, is_stored_as_float, take_nvfp4
from checkpoints_convert.formats.common.weight_format import Converted, Fp8Cache, Matrix, Plain, WeightFormat
from checkpoints_convert.formats.fp8 import PER_TOKEN, STATIC, Fp8
from pallas_kernels import InputQuantizer, Scheme


@dataclasses.dataclass(frozen=True)
class Nvfp4:
    rounds_inputs: bool
    fp8_cache: Fp8Cache = None

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        weight = take_nvfp4(pool, "modelopt", matrix, codes="weight", outer="weight_scale_2", divides=False)
        name = f"{matrix.path}.input_scale"
        if self.rounds_inputs and matrix.torch_class == "Linear":
            # It is the reciprocal of NVFP4's global scale, which vLLM works out in the same way.
            return Converted(weight, InputQuantizer(NVFP4_INPUTS, np.asarray(1 / read_divisor(pool.take(name, ())))))
        if name in pool:  # some weight-only files keep the scale from their calibration
            pool.take(name, ())
        return Converted(weight)


@dataclasses.dataclass(frozen=True)
class Unlisted:
    """A module to which a mixed file gives no algorithm."""

    fp8_cache: Fp8Cache

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if not is_stored_as_float(pool, matrix):
            raise CheckpointError(f"{pool.peek(f'{matrix.path}.weight')} is quantized, but not in quantized_layers")
        return Plain().convert(pool, matrix)


class Algorithm(NamedTuple):
    """With what `config_groups` repeats of it in compressed-tensors' words."""

    format: Fp8 | Nvfp4
    weights: dict[str, Any]
    input_activations: dict[str, Any]


_FP8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": "tensor"}
_BLOCKS = _FP8 | {"strategy": "block", "block_structure": [128, 128]}
_MXFP8 = _FP8 | {"strategy": "group", "group_size": 32}
_NVFP4 = _FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_MXFP8_INPUTS = InputQuantizer(Scheme(8, "float", "group", 32, dynamic=True), power_of_two=True)
ALGORITHMS = {
    "FP8": Algorithm(Fp8("modelopt", STATIC), _FP8, _FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm(
        Fp8("modelopt", InputQuantizer(PER_TOKEN)),
        _FP8 | {"strategy": "channel"},
        _FP8 | {"strategy": "token", "dynamic": True},
    ),
    "FP8_PB_WO": Algorithm(Fp8("modelopt", None, (128, 128)), _BLOCKS, {}),
    "MXFP8": Algorithm(Fp8("modelopt", _MXFP8_INPUTS, (1, 32)), _MXFP8, _MXFP8 | {"dynamic": True}),
    "NVFP4": Algorithm(Nvfp4(rounds_inputs=True), _NVFP4, _NVFP4),
    "W4A16_NVFP4": Algorithm(Nvfp4(rounds_inputs=False), _NVFP4, {}),
}
MIXED = "MIXED_PRECISION"
GROUP_SIZES = {"FP8_PB_WO": 128, "MXFP8": 32, "NVFP4": 16, "W4A16_NVFP4": 16}
LAYER_KEYS = ("quant_algo", "group_size")
KNOWN = {*LAYER_KEYS, "quantized_layers", "kv_cache_scheme", "config_groups", *descriptive_keys.MODELOPT}
ALLOWED: dict[str, tuple[object, ...]] = {
    "kv_cache_quant_algo": ("FP8",),
    "has_zero_point": (False,),
    "pre_quant_scale": (False,),
}


def read_modelopt(settings: Settings) -> WeightFormat:
    """With both files, `settings` has config.json's keys, and the other's under `quantization`."""
    inner = settings.section("quantization")
    name = _algorithm_of(inner if "quant_algo" in inner else settings, (*ALGORITHMS, MIXED))
    settings.refuse_unknown({"quantization", *KNOWN}, ALLOWED)
    inner.refuse_unknown(KNOWN, ALLOWED)
    cache: Fp8Cache = None
    layers: dict[str, str] = {}
    for part in (inner, settings):
        _algorithm_of(part.filled_from(Settings({"quant_algo": name}, part.file)), (name,))
        # Published mixed files have groups that contradict their list of layers, which is what engines follow.
        _check_groups(part.section("config_groups"), [*ALGORITHMS.values()] if name == MIXED else [ALGORITHMS[name]])
        cache = "stored or 1" if _asks_for_fp8_cache(part) else cache
        entries = part.section("quantized_layers")
        for path in entries.values:
            entry = entries.section(path)
            allowed = (layers[path],) if path in layers else tuple(ALGORITHMS) if name == MIXED else (name,)
            layers[path] = _algorithm_of(entry, allowed)
            entry.refuse_unknown(LAYER_KEYS, ALLOWED)
    if name != MIXED:
        return dataclasses.replace(ALGORITHMS[name].format, fp8_cache=cache)
    paths = {each: {path for path in layers if layers[path] == each} for each in dict.fromkeys(layers.values())}
    return ByModule(Unlisted(cache), [(partial(_is_among, paths[each]), ALGORITHMS[each].format) for each in paths])


def _algorithm_of(settings: Settings, allowed: tuple[str, ...]) -> str:
    name = settings.text("quant_algo").upper()  # some releases write one in lower case
    if name not in allowed:
        settings.choice("quant_algo", allowed)
    if name in GROUP_SIZES:  # to the others it means nothing, as the shapes of their scales show
        settings.choice("group_size", (GROUP_SIZES[name],), GROUP_SIZES[name])
    return name


def _is_among(paths: Collection[str], path: str) -> bool:
    """A layer's experts are listed one by one, or all at once."""
    return path in paths or (".experts." in path and path.rsplit(".", 2)[0] in paths)


def _asks_for_fp8_cache(settings: Settings) -> bool:
    if isinstance(settings.get("kv_cache_scheme"), dict):
        _check_arguments(settings.section("kv_cache_scheme"), [_FP8])
    else:
        settings.choice("kv_cache_scheme", (None, "FP8"), None)
    return bool(settings.get("kv_cache_scheme")) or "kv_cache_quant_algo" in settings


def _check_groups(groups: Settings, algorithms: Sequence[Algorithm]) -> None:
    for group in map(groups.section, groups.values):
        group.refuse_unknown(("weights", "input_activations", "targets"))
        for key in ("weights", "input_activations"):
            _check_arguments(group.section(key), [getattr(algorithm, key) for algorithm in algorithms])


def _check_arguments(arguments: Settings, options: Sequence[dict[str, Any]]) -> None:
    allowed = {key: tuple(each[key] for each in options if key in each) for option in options for key in option}
    arguments.refuse_unknown((), allowed)
