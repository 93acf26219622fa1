"""Rotary positions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from pallas_kernels import Rotation

_TICK = 2 * np.pi / 2**32


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Radians per position for each pair of a head's elements, and a factor on the cosines and sines."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    def __call__(self, positions: Int32[Array, "B T"]) -> Rotation:
        """Each layer asks, and XLA works it out once.

        At position 100,000 a float32 product is off by up to 0.007 radians. So angles are counted in ticks of 2^-32
        turns, whose overflow drops the whole turns exactly, and only what is less than a tick is multiplied as a float.
        """
        exact = np.concatenate([-np.array(self.frequencies), self.frequencies]) / _TICK
        ticks, places = np.rint(exact), positions[..., None, None].astype(jnp.int32)
        within_turn = (places * ticks.astype(np.int64).astype(np.int32)).astype(jnp.float32)
        angles = within_turn * np.float32(_TICK) + places * ((exact - ticks) * _TICK).astype(np.float32)
        # Without the barrier, XLA takes the cosines again in each of its own kernels that rotates.
        return Rotation(*jax.lax.optimization_barrier([f(angles) * self.magnitude for f in (jnp.cos, jnp.sin)]))
