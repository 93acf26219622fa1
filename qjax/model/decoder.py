"""The decoder that serves every family."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int, Int32, Shaped

from checkpoints_convert.checkpoint import ModulePaths
from checkpoints_convert.model_config import ModelConfig
from qjax.model import many_tokens, one_token
from qjax.model.attention import Context, LayerCache
from qjax.model.decoder_layer import DecoderLayer
from qjax.model.layers import Norm, look_up
from qjax.model.linear import Weight
from qjax.model.mesh import WHOLE, cut_along, on_each_device
from qjax.model.projections import ColumnParallel, Projections, projections_in
from qjax.model.rotary import rotation
from qjax.model.sharding import MODEL_AXIS

Cache = tuple[LayerCache, ...]

# Layers that are alike are then traced and lowered once.
_run_layer = jax.jit(DecoderLayer.__call__)
_rerun_layer = jax.checkpoint(_run_layer)
# Reading the weights is most of what so few cost. Dropping some in the last layer would only add kernels to compile.
_FEW_TOKENS = 128


class Decoder(nnx.Module):
    """A language model as a pytree. Every method is pure, for use under `jax.jit`, `jax.grad` and `jax.vmap`.

    Calling it and `hidden_states` are public. The other methods serve the engine.
    """

    def __init__(
        self,
        config: ModelConfig,
        paths: ModulePaths,
        dtype: np.dtype,
        *,
        mesh: Mesh | None,
        axis_name: str | None,
        rope_frequencies: tuple[float, ...] | None,
        embed_tokens: Weight | None,
        embed_positions: Weight | None,
        project_in: ColumnParallel | None,
        layers: Sequence[DecoderLayer],
        final_norm: Norm | None,
        project_out: ColumnParallel | None,
        lm_head: ColumnParallel,
    ) -> None:
        self.config = config
        self.paths = paths
        self.mesh = mesh
        self.axis_name = axis_name  # along which the weights are cut, if they are
        self.dtype = dtype
        self.rope_frequencies = rope_frequencies  # with longrope, one of the config's two sets
        self.num_tokens = config.vocab_size  # the ids that may be generated; a table is often padded with more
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
        return self._all_logits(*self._checked(token_ids, attention_mask, positions))

    def hidden_states(
        self,
        token_ids: Int[ArrayLike, "B T"],
        attention_mask: Shaped[ArrayLike, "B T"] | None = None,
        positions: Int[ArrayLike, "B T"] | None = None,
    ) -> tuple[Float32[Array, "B T width"], ...]:
        """As in `transformers`: each layer's input, the embeddings first, and then what the head is given."""
        *inputs, last = self.layer_outputs(*self._checked(token_ids, attention_mask, positions), every=True)
        return (*inputs, self._head_input(last).astype(jnp.float32))

    @on_each_device(cuts_batch=True)
    def layer_outputs(
        self,
        token_ids: Int32[Array, "B T"],
        mask: Bool[Array, "B T"] | None = None,
        positions: Int32[Array, "B T"] | None = None,
        *,
        every: bool = False,
        remat: bool = False,
    ) -> list[Float32[Array, "B T width"]]:
        """With no cache: the last layer's output, after the embeddings and the other layers' if `every`.

        With `remat`, a backward pass keeps only each layer's input, and works the rest out again.
        """
        if positions is None:
            positions = jnp.maximum(jnp.cumsum(jnp.ones_like(token_ids) if mask is None else mask, axis=1) - 1, 0)
        outputs, _ = self._run(token_ids, Context(positions, key_mask=mask), None, remat)
        return outputs if every else outputs[-1:]

    @on_each_device(cuts_batch=False)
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
        (*_, hidden), cache = self._run(token_ids, context, cache, wanted=lengths - 1)
        return self.logits(hidden[:, 0]), cache

    @on_each_device(cuts_batch=False)
    def decode(
        self, token_ids: Int32[Array, " B"], lengths: Int32[Array, " B"], cache: Cache, page_table: Int32[Array, "B W"]
    ) -> tuple[Float32[Array, "B vocab"], Cache]:
        """Add a token to each sequence. `lengths` counts it, and is 0 for a row of padding."""
        hidden, cache = self.extend(token_ids[:, None], lengths, cache, page_table)
        return self.logits(hidden[:, 0]), cache

    @on_each_device(cuts_batch=False)
    def extend(
        self, token_ids: Int32[Array, "B T"], lengths: Int32[Array, " B"], cache: Cache, page_table: Int32[Array, "B W"]
    ) -> tuple[Float32[Array, "B T width"], Cache]:
        """Add T tokens to each sequence, and give the last layer's output for them. `lengths` counts them."""
        positions = lengths[:, None] + jnp.arange(-token_ids.shape[1], 0)
        (*_, hidden), cache = self._run(token_ids, Context(positions, page_table=page_table, lengths=lengths), cache)
        return hidden, cache

    @on_each_device(cuts_batch=False)
    def logits(self, hidden: Float[Array, "*batch width"]) -> Float32[Array, "*batch vocab"]:
        """From the last layer's output."""
        with jax.named_scope("head"):
            logits = self.lm_head(self._head_input(hidden).astype(self.dtype), out_dtype=jnp.float32)
            if (cap := self.config.logit_soft_cap) is not None:
                logits = cap * jnp.tanh(logits / cap)
        if self.axis_name is None:
            return logits
        padded = jax.lax.all_gather(logits, self.axis_name, axis=logits.ndim - 1, tiled=True)
        return padded[..., : self.config.vocab_size]

    def cache_types(self, num_pages: int) -> list[jax.ShapeDtypeStruct]:
        return [layer.attention.cache_type(num_pages) for layer in self.layers]

    def init_cache(self, num_pages: int) -> Cache:
        """So many pages on each device, for its own heads."""
        types = self.cache_types(num_pages)
        count, placement = 1, None
        if self.mesh is not None:
            count = self.mesh.shape.get(MODEL_AXIS, 1)
            placement = NamedSharding(self.mesh, cut_along(self.mesh, MODEL_AXIS))
        return tuple(jnp.zeros((count * num_pages, *each.shape[1:]), each.dtype, device=placement) for each in types)

    def projections(self) -> Iterator[tuple[str, Projections, int]]:
        """Each of the checkpoint's linear layers: its path, the module that holds it, and its place there."""
        scopes = {f"{self.paths.layers}.{index}.": layer for index, layer in enumerate(self.layers)}
        for prefix, scope in ({"": (self.lm_head, self.project_in, self.project_out)} | scopes).items():
            for module in projections_in(scope):
                yield from ((prefix + name, module, index) for index, (name, _) in enumerate(module.shapes))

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
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in self.cache_types(1))

    def check_token_ids(self, token_ids: ArrayLike) -> Int32[Array, "B T"]:
        ids = jnp.asarray(token_ids)
        if ids.ndim != 2 or 0 in ids.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
            found = f"{ids.dtype}{list(ids.shape)}"
            raise ValueError(f"token_ids must be integers of shape [batch, tokens], and not empty; got {found}")
        if self.embed_positions is not None and ids.shape[1] > self.config.max_position_embeddings:
            limit = self.config.max_position_embeddings
            raise ValueError(f"this model has learned {limit} positions, too few for {ids.shape[1]} tokens")
        known = known_values(token_ids)
        if known is not None and (outside := known[(known < 0) | (known >= self.config.vocab_size)]).size:
            raise ValueError(f"token id {outside[0]} is outside the vocabulary of {self.config.vocab_size}")
        return ids.astype(jnp.int32)

    def _checked(self, token_ids: ArrayLike, mask: ArrayLike | None, positions: ArrayLike | None) -> tuple[Any, ...]:
        ids = self.check_token_ids(token_ids)
        if positions is not None and not jnp.issubdtype(found := jnp.asarray(positions).dtype, jnp.integer):
            raise ValueError(f"positions must be integers, not {found}")
        return (
            ids,
            None if mask is None else _shaped_like(ids, mask, "attention_mask") != 0,
            None if positions is None else _shaped_like(ids, positions, "positions"),
        )

    @on_each_device(cuts_batch=True)
    def _all_logits(
        self, token_ids: Int32[Array, "B T"], mask: Bool[Array, "B T"] | None, positions: Int32[Array, "B T"] | None
    ) -> Float32[Array, "B T vocab"]:
        return self.logits(self.layer_outputs(token_ids, mask, positions)[-1])

    @on_each_device(cuts_batch=True)
    def _head_input(self, hidden: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        hidden = hidden if self.final_norm is None else self.final_norm(hidden)
        return hidden if self.project_out is None else self.project_out(hidden.astype(self.dtype))

    def _run(
        self,
        token_ids: Int32[Array, "B T"],
        context: Context,
        cache: Cache | None,
        remat: bool = False,
        wanted: Int32[Array, " B"] | None = None,
    ) -> tuple[list[Float32[Array, "B T width"]], Cache]:
        """The embeddings and every layer's output, on one device. The last is only for the token `wanted`, if any."""
        config = self.config
        table = self.lm_head.parts[0].weight if self.embed_tokens is None else self.embed_tokens
        x = look_up(table, token_ids, config.vocab_size, self.axis_name)
        if config.embedding_scale != 1:
            x *= float(self.dtype.type(config.embedding_scale))  # rounded, as Gemma was trained
        if self.project_in is not None:
            x = self.project_in(x.astype(self.dtype), out_dtype=jnp.float32)
        if self.embed_positions is not None:
            places = jnp.maximum(context.positions, 0) + config.position_offset
            size = config.max_position_embeddings + config.position_offset
            x += look_up(self.embed_positions, places, size, self.axis_name)
        if self.rope_frequencies is not None:
            context = context._replace(
                rotation=rotation(self.rope_frequencies, context.positions, config.rope_magnitude)
            )
        if config.window_rope_frequencies is not None:
            context = context._replace(window_rotation=rotation(config.window_rope_frequencies, context.positions))
        # A pass with no cache may be differentiated, which the fused layers cannot be.
        form: Any = one_token if token_ids.size == 1 else many_tokens
        is_fused = cache is not None and any(map(form.gains_from, self.layers))
        run_layer = form.run_layer if is_fused else _rerun_layer if remat else _run_layer
        outputs, updated, stream = [x], [], form.as_stream(x, self.layers[0]) if is_fused else x
        for layer, pages in zip(self.layers, cache or [None] * len(self.layers), strict=True):
            only = wanted if len(outputs) == len(self.layers) else None
            if only is not None and token_ids.size > _FEW_TOKENS:
                x, pages = _run_layer(layer, x, context, pages, only)
            else:
                stream, pages = run_layer(layer, stream, context, pages)
                x = form.total(stream) if is_fused else stream
                x = x if only is None else x[jnp.arange(len(x)), only][:, None]
            outputs.append(x)
            updated.append(pages)
        return outputs, tuple(updated)


def known_values(array: Any) -> np.ndarray | None:
    """The values, unless they are being traced or lie on other hosts."""
    leaves = [leaf for leaf in jax.tree.leaves(array) if isinstance(leaf, jax.Array)]
    unknown = any(isinstance(leaf, jax.core.Tracer) or not leaf.is_fully_addressable for leaf in leaves)
    return None if unknown else np.asarray(array)


def _shaped_like(token_ids: Int[Array, "B T"], values: ArrayLike, name: str) -> Shaped[Array, "B T"]:
    values = jnp.asarray(values)
    if values.shape not in (token_ids.shape, (1, token_ids.shape[1]), token_ids.shape[1:]):
        raise ValueError(f"{name} must have the shape of token_ids, {token_ids.shape}, not {values.shape}")
    return jnp.broadcast_to(values, token_ids.shape)
