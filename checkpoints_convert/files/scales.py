"""Reading stored scales, and refusing those that would fill the model with NaN."""

import numpy as np
from jaxtyping import Float32

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.tensor_pool import RawTensor


def read_divisor(tensor: RawTensor) -> Float32[np.ndarray, "..."]:
    """An activation or cache scale. Values are divided by it, so it must be positive."""
    values = tensor.array_or(1).astype(np.float32)
    bad = values[~(np.isfinite(values) & (values > 0))]
    if bad.size:
        raise CheckpointError(f"{tensor} holds {bad[0]}, but this scale must be finite and positive")
    return values


def check_finite(scales: np.ndarray, owner: RawTensor) -> np.ndarray:
    """Weight scales only multiply, so zero and negative ones are fine."""
    if not np.isfinite(scales).all():
        raise CheckpointError(f"{owner} holds a NaN or infinite scale; the checkpoint is damaged")
    return scales


def check_all_zero(zero_point: RawTensor) -> None:
    """Some writers store zero points for symmetric schemes too."""
    if (zero_point.array_or(0) != 0).any():
        raise CheckpointError(f"{zero_point} is not zero, although the config calls the scheme symmetric")
