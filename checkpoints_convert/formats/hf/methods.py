"""Which format a config describes."""

from collections.abc import Callable

from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.common.weight_format import Plain, WeightFormat
from checkpoints_convert.formats.compressed_tensors.weights import CompressedTensors
from checkpoints_convert.formats.fp8 import read_fbgemm, read_fp8
from checkpoints_convert.formats.gptq_awq.config import read_auto_round, read_awq, read_gptq
from checkpoints_convert.formats.modelopt import read_modelopt
from checkpoints_convert.formats.mxfp4 import Mxfp4

FORMATS: dict[str, Callable[[Settings], WeightFormat]] = {
    "auto-round": read_auto_round,
    "awq": read_awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": read_fbgemm,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": Mxfp4,
}
OTHER_SPELLINGS = {
    **dict.fromkeys(("compressed_tensors", "sparseml"), "compressed-tensors"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), "modelopt"),  # vLLM's names
}
# Producers that may leave config.json without a word about quantization.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
# These say how zero points are stored, which the tensors do not show.
LAYOUT_KEYS = ("checkpoint_format", "format", "packing_format")


def choose_format(config: Settings, repository: Repository) -> WeightFormat:
    section = (
        config.section("quantization_config")
        or config.section("text_config").section("quantization_config")
        or config.section("compression_config")
        or config.section("sparseml_quantization_config")
    )
    sides = [read_json(*repository.fetch(file)) for file in SIDE_FILES if file in repository]
    if not section and not sides:
        return Plain()
    section = section or sides[0]
    method = _named_method(section) or (SIDE_FILES[sides[0].file] if sides else None)
    if method is None:
        raise section.unsupported("quant_method", "qjax cannot tell how these weights are quantized")
    if method not in FORMATS:
        raise section.unsupported("quant_method", f"qjax reads only {', '.join(FORMATS)} and GGUF")
    weight_format = FORMATS[method](section)
    for side in sides:
        if side is not section and (_named_method(side) or SIDE_FILES[side.file]) == method:
            # The producer reads its own file, and transformers drops keys from config.json as it saves.
            FORMATS[method](side.over(section.values))
            section = _completed(section, side)
            weight_format = FORMATS[method](section)
    return weight_format


def _completed(section: Settings, side: Settings) -> Settings:
    for key in LAYOUT_KEYS:
        if key in section and key in side and str(section.get(key)).lower() != str(side.get(key)).lower():
            raise section.invalid(key, f"{side.get(key)!r} as in {side.file}, or else that file is wrong")
    return section.filled_from(side)


def _named_method(section: Settings) -> str | None:
    if "quant_method" in section:
        method = section.text("quant_method").lower()
        return OTHER_SPELLINGS.get(method, method)
    if "quant_algo" in section:
        return "modelopt"
    return "compressed-tensors" if "sparsity_config" in section else None  # early sparse-only files
