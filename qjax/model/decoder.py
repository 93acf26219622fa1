"""The decoder that serves every family."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, Float, Float32, Int, Int32, Shaped

from checkpoints_convert import ModelConfig
from pallas_kernels import Norm, Sum, Target
from qjax.model.batch import Batch
from qjax.model.block import Block
from qjax.model.embeddings import check_embeds, joined_logits, look_up
from qjax.model.layer_inputs import LayerInputs
from qjax.model.linear import Weight
from qjax.model.mesh import WHOLE, Axes, Devices, Tree, on_each_device, outside_any_mesh, state_spec
from qjax.model.mixers.attention import Attending
from qjax.model.origins import Origin
from qjax.model.projections import ColumnParallel, Projections
from qjax.model.state import Borrowed, LayerState, Pool, State, pools_of

# Layers that are alike are then traced and lowered once.
_run_block = jax.jit(Block.__call__)
_rerun_block = jax.checkpoint(_run_block)
# The last layer drops unwanted tokens only where that saves more than its own kernels cost to compile.
_FEW_TOKENS, _FEW_WANTED_SHARE = 128, 1 / 8


class Decoder(nnx.Module):
    """A language model as a pytree. Every method is pure, for use under `jax.jit`, `jax.grad` and `jax.vmap`.

    Calling it, `embed`, `hidden_states` and `replicate` are public. The other methods serve the engine.
    """

    def __init__(
        self,
        config: ModelConfig,
        dtype: np.dtype,
        *,
        target: Target,
        mesh: Mesh | None,
        axes: Axes,
        axis_name: str | None,
        embed_tokens: Weight | None,
        embed_positions: Weight | None,
        layer_embeddings: Weight | None,
        layer_inputs: LayerInputs | None,
        project_in: ColumnParallel | None,
        layers: Sequence[Block],
        final_norm: Norm | None,
        project_out: ColumnParallel | None,
        lm_head: ColumnParallel,
    ) -> None:
        self.config = config
        self.target = target
        self.mesh = mesh
        self.axes = axes
        self.axis_name = axis_name  # along which the weights are cut, if they are
        self.dtype = dtype
        self.num_tokens = config.vocab_size  # the ids that may be generated; a table is often padded with more
        self.embed_tokens = nnx.data(embed_tokens)  # None if tied to the head
        self.embed_positions = nnx.data(embed_positions)
        self.layer_embeddings = nnx.data(layer_embeddings)
        self.layer_inputs = nnx.data(layer_inputs)
        self.layers = nnx.List(layers)
        self.final_norm = nnx.data(final_norm)
        self.project_in = nnx.data(project_in)
        self.project_out = nnx.data(project_out)
        self.lm_head = lm_head
        self.drafter: Any = nnx.data(None)  # only in the engine's own copy
        self.origins: tuple[Origin, ...] = ()  # of the head and of each of the config's tensors

    def __call__(
        self,
        token_ids: Int[ArrayLike, "B T"] | None = None,
        attention_mask: Shaped[ArrayLike, "B T"] | None = None,
        positions: Int[ArrayLike, "B T"] | None = None,
        *,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        inputs_embeds: Float[ArrayLike, "B T width"] | None = None,
    ) -> Float32[Array, "B T vocab"]:
        """The logits after each token, with no cache.

        Args:
            attention_mask: Zero where a token is padding, on either side.
            positions: By default, each token's count of unmasked tokens before it in its text. Without
                `segment_ids`, a new text begins where they start again.
            segment_ids: Packs several texts into a row. Tokens with equal ids are a text, which sees no other.
            inputs_embeds: In place of `embed(token_ids)`. A model with embeddings for each layer needs the ids too.
        """
        return self._all_logits(self.check_texts(token_ids, attention_mask, positions, segment_ids, inputs_embeds))

    def hidden_states(
        self,
        token_ids: Int[ArrayLike, "B T"] | None = None,
        attention_mask: Shaped[ArrayLike, "B T"] | None = None,
        positions: Int[ArrayLike, "B T"] | None = None,
        *,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        inputs_embeds: Float[ArrayLike, "B T width"] | None = None,
    ) -> tuple[Float32[Array, "B T width"], ...]:
        """As in `transformers`: each layer's input, the embeddings first, and then what the head is given."""
        return self._hidden_states(self.check_texts(token_ids, attention_mask, positions, segment_ids, inputs_embeds))

    def embed(self, token_ids: Int[ArrayLike, "B T"]) -> Float32[Array, "B T width"]:
        """As in `transformers`: the tokens' embeddings with any scale, before any projection or learned positions."""
        return self._look_up(self.check_token_ids(token_ids))

    @on_each_device(cuts_batch=False)
    def step(self, batch: Batch, state: State) -> tuple[Float32[Array, "R vocab"], State]:
        """Caches the batch's tokens, and gives the logits after those that it wants."""
        logits, _, state = self.tapped_step(batch, state, ())
        return logits, state

    def tapped_step(
        self, batch: Batch, state: State, taps: Sequence[int]
    ) -> tuple[Float32[Array, "R vocab"], Float32[Array, "B T tapped"] | None, State]:
        """On one device. It also gives those of `hidden_states` that `taps` lists, side by side, for every token."""
        x, wanted, blocks = self._embed(batch), batch.wanted, list(self.layers)
        states: list[LayerState] = []
        streams = [x]
        inputs = self.own_inputs(x, batch)
        x = x.typed_like(jax.eval_shape(_run_block, blocks[0], x, batch, state[0], None, inputs[0])[0])
        tokens = batch.token_ids.size
        drops_early = wanted is not None and tokens > _FEW_TOKENS and len(wanted) <= tokens * _FEW_WANTED_SHARE
        for block, own, own_input in zip(blocks, state, inputs, strict=True):
            only = wanted if drops_early and block is blocks[-1] and len(blocks) not in taps else None
            x, own = _run_block(block, x, batch, state_seen(block, own, states), only, own_input)
            states.append(own)
            streams.append(x)
        logits = self.logits(x if wanted is None or only is not None else x.take(wanted))
        tapped = [streams[tap].total() if tap < len(blocks) else self._last_hidden(x) for tap in taps]
        return logits.reshape(-1, logits.shape[-1]), jnp.concatenate(tapped, axis=-1) if taps else None, tuple(states)

    def layer_outputs(self, batch: Batch, *, remat: bool = False) -> list[Float32[Array, "B T width"]]:
        """On one device, with no cache: the embeddings, and each layer's output.

        With `remat`, a backward pass keeps only each layer's input, and works the rest out again.
        """
        x, run = self._embed(batch), _rerun_block if remat else _run_block
        outputs = [x.total()]
        lent: list[LayerState] = []
        for block, own_input in zip(self.layers, self.own_inputs(x, batch), strict=True):
            x, own = run(block, Sum.of(outputs[-1], self.dtype), batch, state_seen(block, None, lent), None, own_input)
            outputs.append(x.total())
            lent.append(own)
        return outputs

    def embeddings(self, token_ids: Int32[Array, "B T"], *, scaled: bool = True) -> Float32[Array, "B T width"]:
        """On one device."""
        table = self.lm_head.parts[0].weight if self.embed_tokens is None else self.embed_tokens
        x, scale = look_up(table, token_ids, self.config.vocab_size, self.axis_name), self.config.embedding_scale
        return x * float(self.dtype.type(scale)) if scaled and scale != 1 else x  # rounded, as Gemma was trained

    def own_inputs(self, embedded: Sum, batch: Batch) -> list[Sum | None]:
        """What each layer is given beside the stream."""
        if self.layer_inputs is None or self.layer_embeddings is None:
            return [None] * len(self.layers)
        rows = look_up(self.layer_embeddings, batch.token_ids, self.config.vocab_size, self.axis_name)
        return [Sum.of(each, self.dtype) for each in jnp.unstack(self.layer_inputs(embedded, rows), axis=2)]

    @jax.named_scope("head")
    def logits(self, x: Sum) -> Float32[Array, "*tokens vocab"]:
        """On one device, from the last layer's output."""
        logits = self.lm_head(self._head_input(x), out_dtype=jnp.float32)[0].total()
        if (cap := self.config.logit_soft_cap) is not None:
            logits = cap * jnp.tanh(logits / cap)
        return joined_logits(logits, self.config.vocab_size, self.axis_name)

    @property
    def blocks(self) -> list[Block]:
        """All that have a state: its layers, and then any drafter's."""
        return [*self.layers, *(() if self.drafter is None else self.drafter.blocks)]

    @property
    def pools(self) -> tuple[Pool, ...]:
        return pools_of([block.mixer.declared for block in self.blocks])

    @property
    def attention(self) -> dict[int, Attending]:
        """The mixers of the layers that see keys and values, by their numbers."""
        return {index: block.mixer for index, block in enumerate(self.layers) if isinstance(block.mixer, Attending)}

    def state_types(self, pages: Sequence[int], groups: int = 1) -> State:
        """For so many `pages` of each pool. On a mesh, each device has its own heads."""
        devices, sharding = 1, None
        if self.mesh is not None:
            devices, sharding = self.axes.count(self.mesh), NamedSharding(self.mesh, state_spec(self.axes))
        types = tuple(block.mixer.declared.type(groups, pages[block.mixer.pool], devices) for block in self.blocks)
        return jax.tree.map(lambda each: each.update(sharding=sharding), types)

    def projections(self) -> Iterator[tuple[str, Projections, int]]:
        """Each of the checkpoint's linear layers: its path, the module that holds it, and its place there."""
        for origin in self.origins:
            if isinstance(module := origin.holder(self), Projections):
                yield origin.tensor.path, module, origin.index

    @property
    def device(self) -> jax.Device:
        """The model's device, or the first of this process's."""
        return min(jax.tree.leaves(self.lm_head.parts)[0].sharding.addressable_devices, key=lambda device: device.id)

    @property
    def placement(self) -> jax.sharding.Sharding:
        """Where a step's small inputs go: to the device, or whole to each of the mesh's."""
        return NamedSharding(self.mesh, WHOLE) if self.mesh else jax.tree.leaves(self.lm_head.parts)[0].sharding

    def replicate(self, tree: Tree) -> Tree:
        """A pytree, such as an optimizer's state, with each array whole on each of the model's devices."""
        weight = jax.tree.leaves(self.lm_head.parts)[0]
        if self.mesh is not None or isinstance(weight, jax.core.Tracer):
            return Devices(self.mesh).whole(tree)

        @outside_any_mesh
        def moved(leaf: jax.Array) -> jax.Array:
            """By way of the host, so that it is no more committed than the weights, and can follow a user's mesh."""
            with jax.default_device(self.device):
                return jax.device_put(jax.device_get(leaf), self.placement if weight.committed else None)

        def placed(leaf: jax.Array) -> jax.Array:
            return leaf if isinstance(leaf, jax.core.Tracer) or leaf.sharding == self.placement else moved(leaf)

        return jax.tree.map(placed, jax.device_put(tree))

    def check_token_ids(self, token_ids: ArrayLike) -> Int32[Array, "B T"]:
        ids = jnp.asarray(token_ids)
        if ids.ndim != 2 or 0 in ids.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
            found = f"{ids.dtype}{list(ids.shape)}"
            raise ValueError(f"token_ids must be integers of shape [batch, tokens], and not empty; got {found}")
        known = known_values(token_ids)
        if known is not None and (outside := known[(known < 0) | (known >= self.config.vocab_size)]).size:
            raise ValueError(f"token id {outside[0]} is outside the vocabulary of {self.config.vocab_size}")
        return ids.astype(jnp.int32)

    def check_texts(
        self,
        token_ids: ArrayLike | None,
        mask: ArrayLike | None,
        positions: ArrayLike | None,
        segment_ids: ArrayLike | None,
        inputs_embeds: ArrayLike | None = None,
    ) -> Batch:
        ids, embeds = check_embeds(self.config, token_ids, inputs_embeds)
        ids = self.check_token_ids(ids)

        def per_token(name: str, values: ArrayLike | None, *, integers: bool = True) -> Shaped[Array, "B T"] | None:
            if values is None:
                return None
            array = jnp.asarray(values)
            if integers and not jnp.issubdtype(array.dtype, jnp.integer):
                raise ValueError(f"{name} must be integers, not {array.dtype}")
            if array.shape not in (ids.shape, (1, ids.shape[1]), ids.shape[1:]):
                raise ValueError(f"{name} must have the shape of token_ids, {ids.shape}, not {array.shape}")
            return jnp.broadcast_to(array.astype(jnp.int32) if integers else array != 0, ids.shape)

        real = per_token("attention_mask", mask, integers=False)
        batch = _of_texts(ids, real, per_token("positions", positions), per_token("segment_ids", segment_ids))
        if self.embed_positions is not None:
            last = ids.shape[1] - 1 if positions is None and segment_ids is None else known_values(batch.positions)
            if last is not None and np.max(last) >= (limit := self.config.max_position_embeddings):
                raise ValueError(f"this model has learned {limit} positions, too few for {np.max(last) + 1} tokens")
        return batch._replace(embeds=embeds)

    @on_each_device(cuts_batch=True)
    def _all_logits(self, batch: Batch) -> Float32[Array, "B T vocab"]:
        return self.logits(Sum.of(self.layer_outputs(batch)[-1], self.dtype))

    @on_each_device(cuts_batch=True)
    def _hidden_states(self, batch: Batch) -> tuple[Float32[Array, "B T width"], ...]:
        *inputs, last = self.layer_outputs(batch)
        return (*inputs, self._last_hidden(Sum.of(last, self.dtype)))

    def _last_hidden(self, x: Sum) -> Float32[Array, "B T width"]:
        x = self._head_input(x)
        return x.total() if x.norm is None else x.norm(x.total())

    def _head_input(self, x: Sum) -> Sum:
        x = x.normed(self.final_norm)
        return x if self.project_out is None else self.project_out(x)[0]

    @on_each_device(cuts_batch=True)
    def _look_up(self, token_ids: Int32[Array, "B T"]) -> Float32[Array, "B T width"]:
        return self.embeddings(token_ids)

    def _embed(self, batch: Batch) -> Sum:
        config, x = self.config, self._look_up(batch.token_ids) if batch.embeds is None else batch.embeds
        if self.project_in is not None:
            x = self.project_in.product(x.astype(self.dtype), jnp.float32)
        if self.embed_positions is not None and config.position_offset is not None:
            places = jnp.maximum(batch.positions, 0) + config.position_offset
            size = config.max_position_embeddings + config.position_offset
            x += look_up(self.embed_positions, places, size, self.axis_name)
        return Sum.of(x, self.dtype)


_of_texts = jax.jit(Batch.of_texts)


def state_seen(block: Block, own: LayerState, earlier: Sequence[LayerState]) -> LayerState:
    """A layer's own state, or its lender's among those that the `earlier` layers have given in this pass."""
    declared = block.mixer.declared
    return earlier[declared.lender] if isinstance(declared, Borrowed) else own


def known_values(array: object) -> np.ndarray | None:
    """The values, unless they are being traced or lie on other hosts."""
    leaves = [leaf for leaf in jax.tree.leaves(array) if isinstance(leaf, jax.Array)]
    unknown = any(isinstance(leaf, jax.core.Tracer) or not leaf.is_fully_addressable for leaf in leaves)
    return None if unknown else np.asarray(array)
