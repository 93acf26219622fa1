"""e4m3 weights under `quant_method` "fp8" (AutoFP8, transformers, GPTQModel, DeepSeek, Qwen) or "fbgemm_fp8"."""

import dataclasses
import math

import numpy as np

from checkpoints_convert.files.scales import check_finite
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import RawTensor, TensorPool
from checkpoints_convert.formats.common import descriptive_keys
from checkpoints_convert.formats.common.module_rules import with_dynamic_rules
from checkpoints_convert.formats.common.stored_codes import (
    E4M3_TYPES,
    fp8_encoding,
    is_stored_as_float,
    plane_of_bytes,
    quantized_weight,
    take_scale,
    take_static_inputs,
)
from checkpoints_convert.formats.common.weight_format import Converted, Fp8Cache, Matrix, Plain, WeightFormat
from pallas_kernels import InputQuantizer, Scheme

# Unless the config says otherwise, each of these multiplies its codes, "_inv" too.
WEIGHT_SCALE_SPELLINGS = ("weight_scale", "weight_scale_inv")
INPUT_SCALE_SPELLINGS = ("input_scale", "activation_scale", "act_scale")
STATIC = Scheme(8, "float", "tensor")
PER_TOKEN = Scheme(8, "float", "token", dynamic=True)

E4M3_NAMES = ("e4m3", "e4m3fnuz", "fp8", *E4M3_TYPES)
ALLOWED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("fmt", "format", "checkpoint_format", "expert_dtype", "store_dtype"), E4M3_NAMES),
    "bits": (8,),
    "sym": (True,),
    "desc_act": (False,),
    "dequantize": (False,),
    "act_per_tensor": (False,),
    "method": ("fp8",),
    "weight_scale_method": ("tensor", "row", "block"),
    "weight_scale_semantics": ("inverse",),
    # auto-round repeats the scheme in its own words.
    "data_type": ("fp", "fp8", "block_fp8"),
    "act_data_type": ("fp", "fp8", "block_fp8"),
    "act_bits": (8,),
    "act_sym": (True,),
}
USED = ("activation_scheme", "weight_block_size", "scale_fmt", "kv_cache_scheme", "dynamic", "export")
# The shapes of the scales show whether these are true.
REPEATED = ("group_size", "pack_dtype", "weight_per_tensor")


@dataclasses.dataclass(frozen=True)
class Fp8:
    """`inputs` is a bare scheme if each layer stores the scale of its input, and None if inputs are not rounded."""

    source: str
    inputs: InputQuantizer | Scheme | None
    block_size: tuple[int, int] | None = None
    fp8_cache: Fp8Cache = None
    scales_divide: bool = False

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        codes = pool.take(f"{matrix.path}.weight", matrix.shape, E4M3_TYPES)
        scale_name = pool.spelling(*(f"{matrix.path}.{name}" for name in WEIGHT_SCALE_SPELLINGS))
        scheme = self._weight_scheme(scale_count=math.prod(pool.peek(scale_name).shape))
        scale = take_scale(pool, scale_name, matrix, scheme)
        if self.scales_divide:
            scale = _reciprocal(scale)
        weight = quantized_weight(
            self.source, matrix, scheme, planes=(plane_of_bytes(codes),), scale=scale, encoding=fp8_encoding(codes)
        )
        return Converted(weight, self._inputs(pool, matrix.path) if matrix.torch_class == "Linear" else None)

    def _weight_scheme(self, scale_count: int) -> Scheme:
        if self.block_size is not None and self.block_size[0] == 1:
            return Scheme(8, "float", "group", self.block_size[1])
        if self.block_size is not None:
            return Scheme(8, "float", "block", block_size=self.block_size)
        return Scheme(8, "float", "tensor" if scale_count == 1 else "channel")

    def _inputs(self, pool: TensorPool, path: str) -> InputQuantizer | None:
        if not isinstance(self.inputs, Scheme):
            return self.inputs
        name = pool.spelling(*(f"{path}.{name}" for name in INPUT_SCALE_SPELLINGS))
        return take_static_inputs(pool, name, self.inputs)


def _reciprocal(divisors: RawTensor) -> RawTensor:
    """GPTQModel's own fp8 kernel multiplies by this too."""

    def invert() -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):  # an infinite scale is refused later, by name
            return np.reciprocal(check_finite(divisors.array(), divisors), dtype=np.float32)

    return divisors.derive("float32", divisors.shape, invert)


def read_fp8(settings: Settings) -> WeightFormat:
    return with_dynamic_rules(settings, _read_layer)


def _read_layer(settings: Settings) -> Fp8:
    known = {*USED, *REPEATED, "act_dynamic", "act_group_size", *descriptive_keys.FP8}
    settings.refuse_unknown(known, ALLOWED)
    settings.section("export").refuse_unknown(descriptive_keys.QUARK_EXPORT)
    # Only GPTQModel writes these. Its scales divide, and it rounds no inputs.
    divides = "weight_scale_semantics" in settings or "weight_scale_method" in settings
    power_of_two = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    has_kv_scales = settings.choice("kv_cache_scheme", (None, "static"), None) is not None
    block_size = settings.pair("weight_block_size", None)
    scheme = Scheme(8, "float", "tensor", dynamic=True)
    if block_size is not None:
        scheme = Scheme(8, "float", "group", group_size=block_size[1], dynamic=True)
        settings.choice("act_group_size", (block_size[1],), block_size[1])
    else:
        settings.choice("act_group_size", (0, -1), 0)  # auto-round's words for a tensor and a token
    inputs = {None: None, "static": STATIC, "dynamic": InputQuantizer(scheme, power_of_two=power_of_two)}
    kind = settings.choice("activation_scheme", tuple(inputs), None if divides else "dynamic")
    settings.choice("act_dynamic", (kind == "dynamic",), kind == "dynamic")
    return Fp8("fp8", inputs[kind], block_size, "stored" if has_kv_scales else None, divides)


def read_fbgemm(settings: Settings) -> Fp8:
    settings.refuse_unknown({"activation_scale_ub", *descriptive_keys.COMMON})
    limit = float(settings.positive("activation_scale_ub", 1200.0))
    return Fp8("fbgemm_fp8", InputQuantizer(PER_TOKEN, max_magnitude=limit))
