"""A mixture of experts, in the place of a layer's MLP."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from checkpoints_convert import spec
from pallas_kernels import Experts, InputQuantizer, Norm, Stacking, Sum, Target, prepare_experts, route_experts
from qjax.model.linear import Weight
from qjax.model.mlps.dense import Dense
from qjax.model.mlps.router import Choices, route
from qjax.model.projections import ColumnParallel


class StackedLinear(nnx.Module):
    """One device's experts of the stacks in `names`, in one matrix that is laid out once for its target."""

    def __init__(
        self,
        names: tuple[str, ...],
        weight: Weight,
        bias: Float[Array, " stacked"] | None,
        stacking: Stacking,
        inputs: InputQuantizer | None,
        target: Target,
        dtype: DTypeLike,
    ) -> None:
        self.names = names
        self.stacking = stacking
        self.bias = nnx.data(bias)
        self.inputs = nnx.data(inputs)
        self.weight = nnx.data(prepare_experts(jax.tree.map(jnp.asarray, weight), stacking, dtype, inputs, target))

    @property
    def experts(self) -> Experts:
        return Experts(self.weight, self.stacking, self.inputs, self.bias)


class Mixture(nnx.Module):
    """Every device routes every token. Each holds a run of whole experts, and they sum their results.

    Attributes:
        shared: An MLP that every token takes as well, weighed by the sigmoid of any `shared_gate`.
    """

    def __init__(
        self,
        part: spec.Experts,
        router: ColumnParallel,
        expand: Sequence[StackedLinear],
        contract: StackedLinear,
        *,
        choice_bias: Float[Array, " experts"] | None,
        shared_gate: ColumnParallel | None,
        shared: Dense | None,
        axis_name: str | None,
        target: Target,
    ) -> None:
        self.part = part
        self.router = router
        self.expand = nnx.List(expand)
        self.contract = nnx.data(contract)
        self.choice_bias = nnx.data(choice_bias)
        self.shared_gate = nnx.data(shared_gate)
        self.shared = nnx.data(shared)
        self.axis_name = axis_name
        self.target = target

    def __call__(self, x: Sum) -> Sum:
        """The stream that `x` was normed from, plus the experts' change."""
        tokens = x.value()
        y = self._own_experts(tokens, *self._choose(tokens))
        if self.shared is not None:
            share = self._own_shared(Sum.of(tokens))
            gate = None if self.shared_gate is None else self.shared_gate.product(tokens, jnp.float32)
            y += share if gate is None else jax.nn.sigmoid(gate) * share
        return x.plus(self._summed(y).astype(x.dtype))

    def _choose(self, tokens: Float[Array, "*tokens K"], factor: float = 1.0) -> Choices:
        scores = self.router.product(tokens, jnp.float32) * factor
        return route(scores.reshape(-1, self.part.count), self.part, self.choice_bias)

    def _own_experts(
        self, tokens: Float[Array, "*tokens K"], chosen: Int32[Array, "M k"], weights: Float32[Array, "M k"]
    ) -> Float32[Array, "*tokens K"]:
        if self.axis_name is not None:
            chosen -= jax.lax.axis_index(self.axis_name) * self.contract.stacking.experts
        rows, stacks = tokens.reshape(len(chosen), -1), ([each.experts for each in self.expand], self.contract.experts)
        return route_experts(rows, chosen, weights, *stacks, self._gate, self.target).reshape(tokens.shape)

    def _gate(self, both: Float[Array, "rows 2N"]) -> Float[Array, "rows N"]:
        if (by := self.part.clipping) is None:
            return Sum.of(both).activated(self.part.activation, gated=True).value()
        gate, up = jnp.split(jnp.minimum(both.astype(jnp.float32), by.limit), 2, axis=-1)
        return (jnp.maximum(up, -by.limit) + 1) * gate * jax.nn.sigmoid(by.slope * gate)

    def _own_shared(self, x: Sum) -> Float32[Array, "*tokens K"]:
        assert self.shared is not None
        return self.shared.contract.own_share(self.shared.inner(x)[0])

    def _summed(self, y: Any) -> Any:
        return y if self.axis_name is None else jax.lax.psum(y, self.axis_name)


class NormedMixture(Mixture):
    """`norms` are of the router's input, the experts' input, their sum, the shared MLP's output, and the whole."""

    def __init__(
        self, *parts: Any, norms: Sequence[Norm], expert_scales: Float[Array, " experts"], **shared: Any
    ) -> None:
        super().__init__(*parts, **shared)
        self.norms = nnx.data(tuple(norms))
        self.expert_scales = nnx.data(expert_scales)

    def __call__(self, x: Sum) -> Sum:
        for_router, for_experts, of_experts, of_shared, of_both = self.norms
        chosen, weights = self._choose(x.normed(for_router).value(), x.width**-0.5)
        routed = self._own_experts(x.normed(for_experts).value(), chosen, weights * self.expert_scales[chosen])
        routed, shared = self._summed((routed, self._own_shared(x)))
        return x.plus(of_both(of_experts(routed) + of_shared(shared)))
