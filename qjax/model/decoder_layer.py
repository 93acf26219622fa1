"""One layer of the decoder."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float32, Int32

from qjax.model.attention import Attention, Context, LayerCache
from qjax.model.experts import Experts
from qjax.model.layers import MLP, Norm


class DecoderLayer(nnx.Module):
    def __init__(
        self,
        attention_norm: Norm,
        attention: Attention,
        mlp_norm: Norm,
        mlp: MLP | Experts,
        dtype: np.dtype,
        *,
        pre_norm: bool,
        attention_out_norm: Norm | None,
        mlp_out_norm: Norm | None,
    ) -> None:
        self.attention_norm = attention_norm
        self.attention = attention
        self.mlp_norm = mlp_norm
        self.mlp = mlp
        self.attention_out_norm = nnx.data(attention_out_norm)
        self.mlp_out_norm = nnx.data(mlp_out_norm)
        self.pre_norm = pre_norm
        self.dtype = dtype

    def __call__(
        self,
        x: Float32[Array, "B T width"],
        context: Context,
        cache: LayerCache | None,
        wanted: Int32[Array, " B"] | None = None,
    ) -> tuple[Float32[Array, "B T width"], LayerCache | None]:
        """If only one token of each row is `wanted`, the others go no further than attention."""
        with jax.named_scope("attention"):
            qkv = self.attention.qkv((self.attention_norm(x) if self.pre_norm else x).astype(self.dtype))
            mixed, cache = self.attention.mix(qkv[None], qkv.dtype, context, cache)
            if wanted is not None:
                x, mixed = (each[jnp.arange(len(x)), wanted][:, None] for each in (x, mixed))
            attended = self.attention.out(mixed)
        if not self.pre_norm:
            x = self.attention_norm(x + attended)
            return self.mlp_norm(x + self.mlp(x.astype(self.dtype))), cache
        x += attended if self.attention_out_norm is None else self.attention_out_norm(attended)
        change = self.mlp(self.mlp_norm(x).astype(self.dtype))
        return x + (change if self.mlp_out_norm is None else self.mlp_out_norm(change)), cache
