"""Models for tests: loaded, or as outlines of real sizes, and the arguments of their steps."""

import dataclasses
import math
from pathlib import Path

import jax
import numpy as np
import pytest

from checkpoints_convert import load_checkpoint, random_checkpoint
from pallas_kernels import STRIP, Target
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.weights import ModelOptions, build_model, outline_model

# Its layers have a window of 24 tokens or none.
WINDOWED = Path(__file__).resolve().parents[2] / "families" / "data" / "gemma2.gguf"
forward = jax.jit(Decoder.__call__)
needs_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
ONLY_KERNELS = dataclasses.replace(Target.H100, backend="pallas")


def build(source, **options):
    """From a path or a checkpoint, by default in float32."""
    checkpoint = source if hasattr(source, "tensors") else load_checkpoint(source)
    return build_model(checkpoint, ModelOptions(**{"dtype": "float32"} | options))


def outline(config, format, backend=Target.H100, **options):
    options = ModelOptions(**{"dtype": "bfloat16", "backend": backend} | options)
    return outline_model(random_checkpoint(config, format), options)


def bytes_on_a_device(model):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(model))


def step_arguments(model, rows=1, tokens=1, *, pages=8, width=1, mixed=False):
    """As the engine takes it: one group of so many `pages`, which is donated, and tables `width` pages wide."""
    ids, wanted = np.zeros((1 if mixed else rows, tokens), np.int32), np.zeros(rows, np.int32)
    tables = (np.zeros((rows, width), np.int32),) * len(model.pools)
    strips = np.zeros(tokens // STRIP, np.int32) if mixed else None
    batch = Batch(ids, ids, tables=tables, strips=strips, wanted=wanted if tokens > 1 else None)
    return batch, model.state_types([pages] * len(model.pools))


def traced_step(model, *sizes, **options):
    step = jax.jit(Decoder.step, donate_argnums=2, compiler_options=Target.of().compiler_options)
    return step.trace(model, *step_arguments(model, *sizes, **options))


def for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()
