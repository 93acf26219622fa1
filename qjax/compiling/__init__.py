"""Compiling programs in the background, and keeping them on disk. It knows nothing of models."""

from qjax.compiling.cache import persistent_compiles
from qjax.compiling.compiler import Urgency, pause
from qjax.compiling.recipe import Recipe
from qjax.compiling.threads import Threads

__all__ = ["Recipe", "Threads", "Urgency", "pause", "persistent_compiles"]
