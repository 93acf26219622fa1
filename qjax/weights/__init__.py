"""From a checkpoint to a model, and back."""

from qjax.weights.build import build_model, outline_model
from qjax.weights.options import ModelOptions

__all__ = ["ModelOptions", "build_model", "outline_model"]
