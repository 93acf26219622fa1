"""Which format a config describes."""

from collections.abc import Callable

from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.hf.compressed_tensors import CompressedTensors
from checkpoints_convert.hf.fp8 import Fp8
from checkpoints_convert.hf.weight_format import Plain, WeightFormat
from checkpoints_convert.repository import Repository
from checkpoints_convert.settings import Settings

FORMATS: dict[str, Callable[[Settings], WeightFormat]] = {"fp8": Fp8, "compressed-tensors": CompressedTensors}

# Producers that may leave config.json without a word about quantization.
SIDE_FILES = {"hf_quant_config.json": "ModelOpt", "quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
DISPLAY_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "modelopt": "ModelOpt"}


def choose_format(config: Settings, repository: Repository) -> WeightFormat:
    section = (
        config.section("quantization_config")
        or config.section("compression_config")
        or config.section("sparseml_quantization_config")
    )
    if section:
        method = _method(section)
        if method not in FORMATS:
            name = DISPLAY_NAMES.get(method, method)
            raise _refusal(f"{config.file}: the quantization method is {method!r}", name)
        return FORMATS[method](section)
    for file, name in SIDE_FILES.items():
        if file in repository:
            raise _refusal(f"{repository.label} has {file}", name)
    return Plain()


def _method(section: Settings) -> str:
    if "quant_method" in section:
        return section.text("quant_method").lower().replace("compressed_tensors", "compressed-tensors")
    if "quant_algo" in section:
        return "modelopt"
    if "sparsity_config" in section:  # early sparse-only files
        return "compressed-tensors"
    raise section.unsupported("quant_method", "qjax cannot tell how these weights are quantized")


def _refusal(evidence: str, name: str) -> UnsupportedError:
    return UnsupportedError(f"{evidence}; qjax does not read {name} checkpoints, only fp8, compressed-tensors and GGUF")
