"""The decoder that serves every family."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, Float, Float32, Int, Int32, Shaped

from checkpoints_convert.model_config import ModelConfig
from qjax.model.attention import Attention, Context, LayerCache
from qjax.model.layers import MLP, Norm, look_up, rotation
from qjax.model.linear import QuantizedLinear, Weight
from qjax.model.sharding import CUT, WHOLE, on_each_device

Cache = tuple[LayerCache, ...]


class DecoderLayer(nnx.Module):
    def __init__(
        self, attention_norm: Norm, attention: Attention, mlp_norm: Norm, mlp: MLP, dtype: np.dtype, pre_norm: bool
    ) -> None:
        self.attention_norm = attention_norm
        self.attention = attention
        self.mlp_norm = mlp_norm
        self.mlp = mlp
        self.pre_norm = pre_norm
        self.dtype = dtype

    def __call__(
        self, x: Float32[Array, "B T width"], context: Context, cache: LayerCache | None
    ) -> tuple[Float32[Array, "B T width"], LayerCache | None]:
        if not self.pre_norm:
            attended, cache = self.attention(x.astype(self.dtype), context, cache)
            x = self.attention_norm(x + attended)
            return self.mlp_norm(x + self.mlp(x.astype(self.dtype))), cache
        attended, cache = self.attention(self.attention_norm(x).astype(self.dtype), context, cache)
        x += attended
        return x + self.mlp(self.mlp_norm(x).astype(self.dtype)), cache


# Layers that are alike are then traced and lowered once.
_run_layer = jax.jit(DecoderLayer.__call__)


class Decoder(nnx.Module):
    """A language model as a pytree. Every method is pure, for use under `jax.jit`."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: np.dtype,
        *,
        mesh: Mesh | None,
        embed_tokens: Weight | None,
        embed_positions: Weight | None,
        project_in: QuantizedLinear | None,
        layers: Sequence[DecoderLayer],
        final_norm: Norm | None,
        project_out: QuantizedLinear | None,
        lm_head: QuantizedLinear,
    ) -> None:
        self.config = config
        self.mesh = mesh
        self.dtype = dtype
        self.embed_tokens = nnx.data(embed_tokens)  # None if tied to the head
        self.embed_positions = nnx.data(embed_positions)
        self.layers = nnx.List(layers)
        self.final_norm = nnx.data(final_norm)
        self.project_in = nnx.data(project_in)
        self.project_out = nnx.data(project_out)
        self.lm_head = lm_head

    def __call__(
        self,
        token_ids: Int[ArrayLike, "B T"],
        attention_mask: Shaped[ArrayLike, "B T"] | None = None,
        positions: Int[ArrayLike, "B T"] | None = None,
    ) -> Float32[Array, "B T vocab"]:
        """The logits after each token, with no cache.

        Args:
            attention_mask: Zero where a token is padding, on either side.
            positions: By default, each token's count of unmasked tokens before it.
        """
        token_ids = jnp.asarray(token_ids)
        self._check_token_ids(token_ids)
        mask = None if attention_mask is None else _shaped_like(token_ids, attention_mask, "attention_mask") != 0
        if positions is not None:
            positions = _shaped_like(token_ids, positions, "positions")
        else:
            positions = jnp.maximum(jnp.cumsum(jnp.ones_like(token_ids) if mask is None else mask, axis=1) - 1, 0)
        hidden, _ = self._hidden(token_ids, Context(positions, key_mask=mask), None)
        return self.logits(hidden)

    def prefill(
        self,
        token_ids: Int32[Array, "B T"],
        lengths: Int32[Array, " B"],
        cache: Cache,
        page_table: Int32[Array, "B W"],
        starts: Int32[Array, " B"] | None = None,
    ) -> tuple[Float32[Array, "B vocab"], Cache]:
        """Cache the first `lengths` tokens of each row, and give the logits after the last of them.

        They begin their sequences, or follow the `starts` tokens that are cached already.
        """
        index = jnp.arange(token_ids.shape[1])
        positions = jnp.where(index < lengths[:, None], index if starts is None else starts[:, None] + index, -1)
        context = Context(positions, page_table=page_table, lengths=None if starts is None else starts + lengths)
        hidden, cache = self._hidden(token_ids, context, cache)
        return self.logits(hidden[jnp.arange(len(hidden)), lengths - 1]), cache

    def decode(
        self, token_ids: Int32[Array, " B"], lengths: Int32[Array, " B"], cache: Cache, page_table: Int32[Array, "B W"]
    ) -> tuple[Float32[Array, "B vocab"], Cache]:
        """Add a token to each sequence. `lengths` counts it, and is 0 for a row of padding."""
        hidden, cache = self.extend(token_ids[:, None], lengths, cache, page_table)
        return self.logits(hidden[:, 0]), cache

    def extend(
        self, token_ids: Int32[Array, "B T"], lengths: Int32[Array, " B"], cache: Cache, page_table: Int32[Array, "B W"]
    ) -> tuple[Float32[Array, "B T width"], Cache]:
        """Add T tokens to each sequence, and give the last layer's output for them. `lengths` counts them."""
        positions = lengths[:, None] + jnp.arange(-token_ids.shape[1], 0)
        return self._hidden(token_ids, Context(positions, page_table=page_table, lengths=lengths), cache)

    @jax.named_scope("head")
    def logits(self, hidden: Float[Array, "*batch width"]) -> Float32[Array, "*batch vocab"]:
        """From the last layer's output."""
        return on_each_device(self.mesh, Decoder._own_logits, self, None, hidden)[0]

    def _own_logits(
        self, cache: None, hidden: Float[Array, "*batch width"]
    ) -> tuple[Float32[Array, "*batch vocab"], None]:
        hidden = (hidden if self.final_norm is None else self.final_norm(hidden)).astype(self.dtype)
        hidden = hidden if self.project_out is None else self.project_out(hidden)
        return self.lm_head(hidden, out_dtype=jnp.float32), cache

    def init_cache(self, num_pages: int) -> Cache:
        types = [layer.attention.cache_type(num_pages) for layer in self.layers]
        count, placement = (1, None) if self.mesh is None else (self.mesh.size, NamedSharding(self.mesh, CUT))
        return tuple(jnp.zeros((count * num_pages, *each.shape[1:]), each.dtype, device=placement) for each in types)

    @property
    def device(self) -> jax.Device:
        """The model's device, or the first of this process's."""
        return min(jax.tree.leaves(self.lm_head)[0].sharding.addressable_devices, key=lambda device: device.id)

    @property
    def placement(self) -> jax.Device | NamedSharding:
        """Where a step's small inputs go: to the device, or whole to each of the mesh's."""
        return self.device if self.mesh is None else NamedSharding(self.mesh, WHOLE)

    @property
    def page_bytes(self) -> int:
        """What one page of the cache takes on each device, over all layers."""
        types = [layer.attention.cache_type(1) for layer in self.layers]
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in types)

    def _hidden(
        self, token_ids: Int32[Array, "B T"], context: Context, cache: Cache | None
    ) -> tuple[Float32[Array, "B T width"], Cache]:
        return on_each_device(self.mesh, Decoder._own_hidden, self, cache, token_ids, context)

    def _own_hidden(
        self, cache: Cache | None, token_ids: Int32[Array, "B T"], context: Context
    ) -> tuple[Float32[Array, "B T width"], Cache]:
        x = look_up(self.lm_head.weight if self.embed_tokens is None else self.embed_tokens, token_ids)
        if self.project_in is not None:
            x = self.project_in(x.astype(self.dtype), out_dtype=jnp.float32)
        if self.embed_positions is not None:
            x += look_up(self.embed_positions, jnp.maximum(context.positions, 0) + self.config.position_offset)
        if self.config.rope_frequencies is not None:
            context = context._replace(rotation=rotation(self.config.rope_frequencies, context.positions))
        updated = []
        for index, layer in enumerate(self.layers):
            x, layer_cache = _run_layer(layer, x, context, None if cache is None else cache[index])
            updated.append(layer_cache)
        return x, tuple(updated)

    def _check_token_ids(self, token_ids: Shaped[Array, "..."]) -> None:
        if token_ids.ndim != 2 or 0 in token_ids.shape or not jnp.issubdtype(token_ids.dtype, jnp.integer):
            found = f"{token_ids.dtype}{list(token_ids.shape)}"
            raise ValueError(f"token_ids must be integers of shape [batch, tokens], and not empty; got {found}")
        if self.embed_positions is not None and token_ids.shape[1] > self.config.max_position_embeddings:
            limit = self.config.max_position_embeddings
            raise ValueError(f"this model has learned {limit} positions, too few for {token_ids.shape[1]} tokens")
        if not isinstance(token_ids, jax.core.Tracer):
            ids = np.asarray(token_ids)
            if (outside := ids[(ids < 0) | (ids >= self.config.vocab_size)]).size:
                raise ValueError(f"token id {outside[0]} is outside the vocabulary of {self.config.vocab_size}")


def _shaped_like(token_ids: Int[Array, "B T"], values: ArrayLike, name: str) -> Shaped[Array, "B T"]:
    values = jnp.asarray(values)
    if values.shape not in (token_ids.shape, (1, token_ids.shape[1]), token_ids.shape[1:]):
        raise ValueError(f"{name} must have the shape of token_ids, {token_ids.shape}, not {values.shape}")
    return jnp.broadcast_to(values, token_ids.shape)
