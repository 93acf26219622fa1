"""e4m3 weights under `quant_method` "fp8" (AutoFP8, transformers, DeepSeek, Qwen), "fbgemm_fp8" or "modelopt"."""

import dataclasses
import math

from checkpoints_convert.hf.stored_codes import (
    E4M3_TYPES,
    fp8_encoding,
    is_stored_as_float,
    plane_of_bytes,
    quantized_weight,
    take_scale,
    take_static_inputs,
)
from checkpoints_convert.hf.weight_format import Converted, Matrix, Plain
from checkpoints_convert.settings import Settings
from checkpoints_convert.tensor_pool import TensorPool
from pallas_kernels import Scheme
from pallas_kernels.quantizers import InputQuantizer

# Every one of these multiplies its codes, "_inv" too.
WEIGHT_SCALE_SPELLINGS = ("weight_scale", "weight_scale_inv")
INPUT_SCALE_SPELLINGS = ("input_scale", "activation_scale", "act_scale")


@dataclasses.dataclass(frozen=True)
class Fp8:
    """Without `dynamic_inputs`, each layer stores the scale of its input."""

    source: str
    dynamic_inputs: InputQuantizer | None = None
    block_size: tuple[int, int] | None = None
    promises_kv_scales: bool = False

    def convert(self, pool: TensorPool, matrix: Matrix) -> Converted:
        if is_stored_as_float(pool, matrix):
            return Plain().convert(pool, matrix)
        codes = pool.take(f"{matrix.path}.weight", matrix.shape, E4M3_TYPES)
        scale_name = pool.spelling(*(f"{matrix.path}.{name}" for name in WEIGHT_SCALE_SPELLINGS))
        scheme = self._weight_scheme(scale_count=math.prod(pool.peek(scale_name).shape))
        scale = take_scale(pool, scale_name, matrix, scheme)
        weight = quantized_weight(
            self.source, matrix, scheme, plane=plane_of_bytes(codes), scale=scale, encoding=fp8_encoding(codes)
        )
        return Converted(weight, self._inputs(pool, matrix.path) if matrix.torch_class == "Linear" else None)

    def _weight_scheme(self, scale_count: int) -> Scheme:
        if self.block_size is not None:
            return Scheme(8, "float", "block", block_size=self.block_size)
        return Scheme(8, "float", "tensor" if scale_count == 1 else "channel")

    def _inputs(self, pool: TensorPool, path: str) -> InputQuantizer:
        if self.dynamic_inputs is not None:
            return self.dynamic_inputs
        name = pool.spelling(*(f"{path}.{name}" for name in INPUT_SCALE_SPELLINGS))
        return take_static_inputs(pool, name, Scheme(8, "float", "tensor"))


def read_fp8(settings: Settings) -> Fp8:
    settings.choice("fmt", ("e4m3",), "e4m3")
    power_of_two = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    static = settings.choice("activation_scheme", ("static", "dynamic"), "dynamic") == "static"
    has_kv_scales = settings.choice("kv_cache_scheme", (None, "static"), None) is not None
    block_size = settings.pair("weight_block_size", None)
    scheme = Scheme(8, "float", "tensor", dynamic=True)
    if block_size is not None:
        scheme = Scheme(8, "float", "group", group_size=block_size[1], dynamic=True)
    return Fp8("fp8", None if static else InputQuantizer(scheme, power_of_two=power_of_two), block_size, has_kv_scales)


def read_fbgemm(settings: Settings) -> Fp8:
    limit = float(settings.positive("activation_scale_ub", 1200.0))
    return Fp8("fbgemm_fp8", InputQuantizer(Scheme(8, "float", "token", dynamic=True), max_magnitude=limit))


def read_modelopt(settings: Settings) -> Fp8:
    settings = settings.section("quantization") or settings
    settings.choice("quant_algo", ("FP8",))
    settings.choice("kv_cache_quant_algo", (None, "FP8"), None)
    if isinstance(settings.get("kv_cache_scheme"), dict):
        settings.section("kv_cache_scheme").choice("type", ("float",))
        settings.section("kv_cache_scheme").choice("num_bits", (8,))
    else:
        settings.choice("kv_cache_scheme", (None, "FP8"), None)
    # ModelOpt may ask for an fp8 cache and yet store no scales for it, so none are promised.
    return Fp8("modelopt")
