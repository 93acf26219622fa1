"""Rotary positions."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

Rotation = tuple[Float32[Array, "B T 1 rotated"], Float32[Array, "B T 1 rotated"]]

_TICK = 2 * np.pi / 2**32


def rotation(frequencies: tuple[float, ...], positions: Int32[Array, "B T"], magnitude: float = 1.0) -> Rotation:
    """The cosines and signed sines by which `rotate` multiplies.

    At position 100,000 a float32 product is off by up to 0.007 radians. So angles are counted in ticks of 2^-32 turns,
    whose overflow drops the whole turns exactly, and only what is less than a tick is multiplied as a float.
    """
    exact = np.concatenate([-np.array(frequencies), frequencies]) / _TICK
    ticks, places = np.rint(exact), positions[..., None, None].astype(jnp.int32)
    within_turn = places * ticks.astype(np.int64).astype(np.int32)
    angles = within_turn.astype(jnp.float32) * np.float32(_TICK) + places * ((exact - ticks) * _TICK).astype(np.float32)
    cosines, sines = jnp.cos(angles), jnp.sin(angles)
    return (cosines, sines) if magnitude == 1 else (cosines * magnitude, sines * magnitude)


def rotate(x: Float[Array, "B T heads D"], by: Rotation) -> Float32[Array, "B T heads D"]:
    """Of a head's first 2n elements, pairs element i with element i + n. Any others stay as they are."""
    size = by[0].shape[-1]
    if size < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :size], by), x[..., size:].astype(jnp.float32)], axis=-1)
    partners = x.reshape(*x.shape[:-1], 2, -1)[..., ::-1, :].reshape(x.shape)
    return x * by[0] + partners * by[1]
