"""The one decoder and its layers."""

from qjax.model.decoder import Decoder
from qjax.model.linear import QuantizedLinear

__all__ = ["Decoder", "QuantizedLinear"]
