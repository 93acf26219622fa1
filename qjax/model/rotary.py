"""Rotary positions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from pallas_kernels.attention.heads import Rotation

_TICK = 2 * np.pi / 2**32


def rotation(frequencies: tuple[float, ...], positions: Int32[Array, "B T"], magnitude: float = 1.0) -> Rotation:
    """The cosines and signed sines by which queries and keys turn.

    At position 100,000 a float32 product is off by up to 0.007 radians. So angles are counted in ticks of 2^-32 turns,
    whose overflow drops the whole turns exactly, and only what is less than a tick is multiplied as a float.
    """
    exact = np.concatenate([-np.array(frequencies), frequencies]) / _TICK
    ticks, places = np.rint(exact), positions[..., None, None].astype(jnp.int32)
    within_turn = places * ticks.astype(np.int64).astype(np.int32)
    angles = within_turn.astype(jnp.float32) * np.float32(_TICK) + places * ((exact - ticks) * _TICK).astype(np.float32)
    cosines, sines = jnp.cos(angles), jnp.sin(angles)
    return Rotation(cosines, sines) if magnitude == 1 else Rotation(cosines * magnitude, sines * magnitude)
