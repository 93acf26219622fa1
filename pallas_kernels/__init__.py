"""Packed weights, a paged cache, and the operations on them, each with an XLA form and a Hopper kernel."""

from pallas_kernels.quantized_array import QuantizedArray
from pallas_kernels.quantizers import quantize
from pallas_kernels.scheme import Scheme

__all__ = ["QuantizedArray", "Scheme", "quantize"]
