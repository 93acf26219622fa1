"""Compiling programs in the background, and keeping them on disk. It knows nothing of models."""

from qjax.compiling.cache import persistent_compiles
from qjax.compiling.compiler import Urgency, pause
from qjax.compiling.recipe import Recipe

__all__ = ["Recipe", "Urgency", "pause", "persistent_compiles"]
