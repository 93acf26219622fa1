"""A projection whose rows for each head meet only that head's input, as latent attention needs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels import QuantizedArray
from qjax.model.projections import ColumnParallel


class HeadParallel(ColumnParallel):
    """Its one weight stays packed, in no kernel's layout, and is widened for each use."""

    def by_heads(
        self, x: Float[Array, "*tokens heads K"], rows: slice, *, transposed: bool = False
    ) -> Float32[Array, "*tokens heads N"]:
        """Through these `rows` of each head's."""
        tokens, heads = x.shape[:-2], x.shape[-2]

        def product(formula: str, first: Array, second: Array) -> Array:
            operands = first.astype(x.dtype), second.astype(x.dtype)
            return jnp.einsum(formula, *operands, preferred_element_type=jnp.float32)

        def change(a: Float[Array, "slots rank K"], b: Float[Array, "slots rank N"], taken: Array) -> Array:
            factors = [jnp.broadcast_to(a[:, :, None], (*a.shape[:2], heads, a.shape[2]))]
            factors.append(b.reshape(*b.shape[:2], heads, -1)[..., rows])
            first, second = factors[::-1] if transposed else factors
            return product("thsr,srhn->thn", product("thk,srhk->thsr", x, first) * taken[:, None, :, None], second)

        # The barrier keeps XLA from widening every layer's weight at the start.
        x, weight = jax.lax.optimization_barrier((x.reshape(-1, *x.shape[-2:]), self.parts[0].weight))
        weight = weight.dequantize(x.dtype) if isinstance(weight, QuantizedArray) else weight
        each = weight.reshape(heads, -1, weight.shape[1])[:, rows]
        y, choices = product("thk,hkn->thn" if transposed else "thk,hnk->thn", x, each), jnp.zeros((len(x), 1), int)
        if self.bank is not None:
            choices = next(each for each in self.bank.choices if len(each) == len(x))[:, None]
            a, b = self.bank.factors
            y += change(a, b, choices == 1 + jnp.arange(len(a)))
        if (adapter := self.adapters[0]) is not None:
            a, b = adapter.lora_a.get_value(), adapter.lora_b.get_value()
            y += adapter.scale * change(a[None], (b if self.rows is None else b[self.rows[0]]).T[None], choices == 0)
        return y.reshape(*tokens, heads, -1)
