"""The one decoder, its layers, and how a checkpoint becomes one."""

from qjax.model.build import build_model, outline_model
from qjax.model.decoder import Decoder
from qjax.model.linear import QuantizedLinear
from qjax.model.options import ModelOptions

__all__ = ["Decoder", "ModelOptions", "QuantizedLinear", "build_model", "outline_model"]
