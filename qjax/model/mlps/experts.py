"""A mixture of experts, in the place of a layer's MLP."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from checkpoints_convert import spec
from pallas_kernels import (
    Experts,
    InputQuantizer,
    Linear,
    Norm,
    Ranking,
    Stacking,
    Sum,
    Target,
    for_several_products,
    prepare_experts,
    route_experts,
)
from qjax.model.linear import Weight
from qjax.model.mlps.dense import Dense
from qjax.model.mlps.router import route
from qjax.model.projections import ColumnParallel, side_by_side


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
        rows, stream = for_several_products(x, self.target)
        modules: list[Any] = [(each, jnp.float32) for each in (self.router, self.shared_gate) if each is not None]
        if self.shared is not None:
            modules.append((self.shared.expand, None))
        (scores, *shared), _ = side_by_side(rows, modules)
        if self.shared is None:
            y, _ = self._own_experts(rows, scores.total())
        else:
            inner = self.shared.activated(shared[-1])
            y, share = self._own_experts(rows, scores.total(), beside=self.shared.contract.plain_share(inner))
            share = self.shared.contract.own_share(inner) if share is None else share
            y += share if self.shared_gate is None else jax.nn.sigmoid(shared[0].total()) * share
        return stream.plus(self._summed(y).astype(x.dtype))

    @property
    def first_weights(self) -> list[Weight]:
        """Those that are read whatever is chosen."""
        return [part.weight for part in self.router.parts] + (self.shared.first_weights if self.shared else [])

    def _own_experts(
        self,
        x: Sum,
        scores: Float32[Array, "*tokens experts"],
        scales: Float[Array, " experts"] | None = None,
        beside: tuple[Sum, Linear] | None = None,
    ) -> tuple[Float32[Array, "*tokens K"], Float32[Array, "1 K"] | None]:
        keys, weigh = route(scores.reshape(-1, self.part.count), self.part, self.choice_bias, scales)
        held = self.contract.stacking.experts
        first = None if self.axis_name is None else jax.lax.axis_index(self.axis_name)[None] * held
        ranking = Ranking(keys, self.part.per_token, held, first)
        stacks = [each.experts for each in self.expand], self.contract.experts
        y, other = route_experts(x, ranking, weigh, *stacks, self._gate, self.target, beside)
        return y.reshape(*x.tokens, -1), other

    def _gate(self, both: Sum) -> Sum:
        by = self.part.clipping
        return both.activated(self.part.activation, gated=True, clipping=None if by is None else (by.limit, by.slope))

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
        scores, _ = self.router(x.normed(for_router), out_dtype=jnp.float32)
        routed, _ = self._own_experts(x.normed(for_experts), scores.total() * x.width**-0.5, self.expert_scales)
        assert self.shared is not None
        shared = self.shared.contract.own_share(self.shared.activated(self.shared.expand(x)[0]))
        routed, shared = self._summed((routed, shared))
        return x.plus(of_both(of_experts(routed) + of_shared(shared)))
