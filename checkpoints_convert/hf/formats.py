"""Which format a config describes."""

from collections.abc import Callable

from checkpoints_convert.files import read_json
from checkpoints_convert.hf.compressed_tensors import CompressedTensors
from checkpoints_convert.hf.fp8 import read_fbgemm, read_fp8, read_modelopt
from checkpoints_convert.hf.gptq_awq import Awq, Gptq
from checkpoints_convert.hf.weight_format import Plain, WeightFormat
from checkpoints_convert.repository import Repository
from checkpoints_convert.settings import Settings

FORMATS: dict[str, Callable[[Settings], WeightFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": read_fbgemm,
    "fp8": read_fp8,
    "gptq": Gptq,
    "modelopt": read_modelopt,
}
OTHER_SPELLINGS = {"compressed_tensors": "compressed-tensors", "sparseml": "compressed-tensors"}
# Producers that may leave config.json without a word about quantization.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def choose_format(config: Settings, repository: Repository) -> WeightFormat:
    section = (
        config.section("quantization_config")
        or config.section("text_config").section("quantization_config")
        or config.section("compression_config")
        or config.section("sparseml_quantization_config")
    )
    side_file = next((file for file in SIDE_FILES if file in repository), None)
    if not section:
        if side_file is None:
            return Plain()
        section = read_json(*repository.fetch(side_file))
    method = _named_method(section) or SIDE_FILES.get(side_file or "")
    if method is None:
        raise section.unsupported("quant_method", "qjax cannot tell how these weights are quantized")
    if method not in FORMATS:
        raise section.unsupported("quant_method", f"qjax reads only {', '.join(FORMATS)} and GGUF")
    return FORMATS[method](section)


def _named_method(section: Settings) -> str | None:
    if "quant_method" in section:
        method = section.text("quant_method").lower()
        return OTHER_SPELLINGS.get(method, method)
    if "quant_algo" in section:
        return "modelopt"
    return "compressed-tensors" if "sparsity_config" in section else None  # early sparse-only files
