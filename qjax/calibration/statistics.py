"""What is kept of the values that reach a projection or a cache, and the scales that follow from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels import InputQuantizer, Scheme, round_weights

# Doubling a scale changes no float's rounding, so these few stand for all scales.
_FRACTIONS = np.exp2(np.arange(16, dtype=np.float32) / 16)
# The largest value seen gets at most this code: half of e4m3's largest, since other texts have larger values.
_PEAK_CODE = 224


class Inputs(NamedTuple):
    """Of a projection. A stack has `products` and `tokens` for each expert, and one range for all."""

    products: Float32[Array, "*experts K K"]
    tokens: Float32[Array, "*experts"]
    least: Float32[Array, ""]
    most: Float32[Array, ""]

    @classmethod
    def of(cls, x: Float[Array, "M K"], real: Bool[Array, " M"]) -> "Inputs":
        x = jnp.where(real[:, None], x.astype(jnp.float32), 0)
        return cls(jnp.matmul(x.T, x, precision="highest"), real.sum(dtype=jnp.float32), x.min(), x.max())

    @classmethod
    def of_tiles(
        cls, x: Float[Array, "M K"], real: Bool[Array, " M"], tile_experts: Int32[Array, " tiles"], experts: int
    ) -> "Inputs":
        def add(total: Inputs, tile: tuple[Array, Array, Array]) -> tuple[Inputs, None]:
            own, expert = cls.of(*tile[:2]), jnp.maximum(tile[2], 0)  # an idle tile has no real rows
            sums = total.products.at[expert].add(own.products), total.tokens.at[expert].add(own.tokens)
            return cls(*sums, jnp.minimum(total.least, own.least), jnp.maximum(total.most, own.most)), None

        count, width = len(tile_experts), x.shape[1]
        nothing = cls(*(jnp.zeros(shape, jnp.float32) for shape in ((experts, width, width), (experts,), (), ())))
        return jax.lax.scan(add, nothing, (x.reshape(count, -1, width), real.reshape(count, -1), tile_experts))[0]

    def joined(self, other: "Inputs") -> "Inputs":
        ends = jnp.minimum(self.least, other.least), jnp.maximum(self.most, other.most)
        return Inputs(self.products + other.products, self.tokens + other.tokens, *ends)

    def quantizer(self, scheme: Scheme) -> InputQuantizer:
        """A static one, which covers all that was seen."""
        _, *numbers = round_weights(jnp.stack([self.least, self.most])[None], scheme, search=False)
        return InputQuantizer(scheme, *jax.tree.map(lambda each: np.full(self.tokens.shape, each[0, 0]), numbers))


class Cached(NamedTuple):
    """Of each head's keys and of its values: the largest, and the squared error of rounding under each fraction."""

    peaks: Float32[Array, "heads 2"]
    errors: Float32[Array, "fractions heads 2"]

    @classmethod
    def of(
        cls, keys: Float[Array, "B T heads D"], values: Float[Array, "B T heads V"], real: Bool[Array, "B T"], bits: int
    ) -> "Cached":
        """For a cache whose numbers have so many `bits` of mantissa."""

        def half(x: Float[Array, "B T heads D"]) -> tuple[Float32[Array, " heads"], Float32[Array, "fractions heads"]]:
            x = jnp.where(real[..., None, None], x.astype(jnp.float32), 0)

            def error(scale: Array) -> Float32[Array, " heads"]:
                return jnp.square(jax.lax.reduce_precision(x / scale, 8, bits) * scale - x).sum((0, 1, 3))

            return jnp.abs(x).max((0, 1, 3)), jax.lax.map(error, _FRACTIONS)

        return cls(*(jnp.stack(pair, -1) for pair in zip(half(keys), half(values), strict=True)))

    def joined(self, other: "Cached") -> "Cached":
        return Cached(jnp.maximum(self.peaks, other.peaks), self.errors + other.errors)

    def scales(self) -> Float32[np.ndarray, "heads 2"]:
        """The best fraction, times the least power of two under which the largest value fits."""
        fractions, peaks = _FRACTIONS[np.argmin(np.asarray(self.errors), axis=0)], np.asarray(self.peaks)
        return fractions * np.exp2(np.ceil(np.log2(np.where(peaks > 0, peaks, _PEAK_CODE) / (_PEAK_CODE * fractions))))
