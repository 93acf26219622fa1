"""A mixture of experts, in the place of a layer's MLP."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from checkpoints_convert.model_config import ModelConfig
from pallas_kernels import QuantizedArray
from pallas_kernels.experts.api import grouped_matmul, prepare
from pallas_kernels.experts.dispatch import IDLE, Dispatch, sum_choices
from pallas_kernels.experts.stacks import Stacking
from pallas_kernels.quantizers import InputQuantizer
from qjax.model.layers import MLP, activated
from qjax.model.linear import Weight
from qjax.model.projections import ColumnParallel


class StackedLinear(nnx.Module):
    """One device's experts of the stacks in `names`, in one matrix that is laid out once for its backend."""

    def __init__(
        self,
        names: tuple[str, ...],
        weight: Weight,
        stacking: Stacking,
        inputs: InputQuantizer | None,
        backend: str,
        dtype: DTypeLike,
    ) -> None:
        self.names = names
        self.stacking = stacking
        self.inputs = nnx.data(inputs)
        if isinstance(weight, QuantizedArray):
            weight = prepare(weight, stacking, dtype, inputs, backend)
        self.weight = nnx.data(weight)

    def __call__(self, x: Float[Array, "rows K"], tile_experts: Int32[Array, " tiles"]) -> Float[Array, "rows N"]:
        return grouped_matmul(x, self.weight, tile_experts, self.stacking, self.inputs)


class Experts(nnx.Module):
    """Every device routes every token. Each holds a run of whole experts, and they sum their results."""

    def __init__(
        self,
        config: ModelConfig,
        router: ColumnParallel,
        expand: Sequence[StackedLinear],
        contract: StackedLinear,
        *,
        shared_gate: ColumnParallel | None,
        shared: MLP | None,
        axis_name: str | None,
    ) -> None:
        self.per_token = config.num_experts_per_tok
        self.normalizes = config.norm_topk_prob
        self.activation = config.hidden_act
        self.axis_name = axis_name
        self.router = router
        self.expand = nnx.List(expand)
        self.contract = nnx.data(contract)
        self.shared_gate = nnx.data(shared_gate)
        self.shared = nnx.data(shared)

    @jax.named_scope("experts")
    def __call__(self, x: Float[Array, "B T width"]) -> Float[Array, "B T width"]:
        tokens, count = x.reshape(-1, x.shape[-1]), self.contract.stacking.experts
        scores = self.router(tokens, out_dtype=jnp.float32)
        best, chosen = jax.lax.top_k(scores, self.per_token)
        weights = jnp.exp(best - best[:, :1])
        weights /= (sum_choices(weights) if self.normalizes else jnp.exp(scores - best[:, :1]).sum(-1))[:, None]
        if self.axis_name is not None:
            chosen -= jax.lax.axis_index(self.axis_name) * count
            chosen = jnp.where((chosen >= 0) & (chosen < count), chosen, IDLE)

        dispatch = Dispatch.of(chosen, count)
        rows = dispatch.spread(tokens)
        hidden = jnp.concatenate([part(rows, dispatch.tile_experts) for part in self.expand], axis=-1)
        results = self.contract(activated(hidden, self.activation, gated=True), dispatch.tile_experts)
        y = dispatch.combine(results, weights).reshape(x.shape)
        if self.shared is not None and self.shared_gate is not None:
            share = self.shared.contract.own_share(self.shared.inner(x))
            y += jax.nn.sigmoid(self.shared_gate(x, out_dtype=jnp.float32)) * share
        if self.axis_name is not None:
            y = jax.lax.psum(y, self.axis_name)
        return y.astype(x.dtype)
