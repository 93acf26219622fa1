"""Packed weights, a paged cache, and the operations on them, each with an XLA form and a Hopper kernel."""

from pallas_kernels.attention.api import paged_attention
from pallas_kernels.block_fp8.api import per_block_cast_to_fp8, per_token_group_quant_fp8, w8a8_block_fp8_matmul
from pallas_kernels.kv_pages import init_kv_pages, write_kv
from pallas_kernels.matmul.api import quantized_matmul
from pallas_kernels.quantized_array import QuantizedArray
from pallas_kernels.quantizers import quantize
from pallas_kernels.scheme import Scheme

__all__ = [
    "QuantizedArray",
    "Scheme",
    "init_kv_pages",
    "paged_attention",
    "per_block_cast_to_fp8",
    "per_token_group_quant_fp8",
    "quantize",
    "quantized_matmul",
    "w8a8_block_fp8_matmul",
    "write_kv",
]
