"""A mixture of experts, in the place of a layer's MLP."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Experts, InputQuantizer, Stacking, Sum, Target, prepare_experts, route_experts
from qjax.model.linear import Weight
from qjax.model.mlps.dense import Dense
from qjax.model.projections import ColumnParallel


class StackedLinear(nnx.Module):
    """One device's experts of the stacks in `names`, in one matrix that is laid out once for its target."""

    def __init__(
        self,
        names: tuple[str, ...],
        weight: Weight,
        stacking: Stacking,
        inputs: InputQuantizer | None,
        target: Target,
        dtype: DTypeLike,
    ) -> None:
        self.names = names
        self.stacking = stacking
        self.inputs = nnx.data(inputs)
        self.weight = nnx.data(prepare_experts(jax.tree.map(jnp.asarray, weight), stacking, dtype, inputs, target))

    @property
    def experts(self) -> Experts:
        return Experts(self.weight, self.stacking, self.inputs)


class Mixture(nnx.Module):
    """Every device routes every token. Each holds a run of whole experts, and they sum their results.

    Attributes:
        normalizes: The chosen experts' weights are scaled to sum to 1.
        shared: An MLP that every token takes as well, weighed by the sigmoid of `shared_gate`.
    """

    def __init__(
        self,
        router: ColumnParallel,
        expand: Sequence[StackedLinear],
        contract: StackedLinear,
        *,
        per_token: int,
        normalizes: bool,
        activation: str,
        shared_gate: ColumnParallel | None,
        shared: Dense | None,
        axis_name: str | None,
        target: Target,
    ) -> None:
        self.router = router
        self.expand = nnx.List(expand)
        self.contract = nnx.data(contract)
        self.per_token = per_token
        self.normalizes = normalizes
        self.activation = activation
        self.shared_gate = nnx.data(shared_gate)
        self.shared = nnx.data(shared)
        self.axis_name = axis_name
        self.target = target

    def __call__(self, x: Sum) -> Sum:
        """The stream that `x` was normed from, plus the experts' change."""
        tokens = x.value().reshape(-1, x.width)
        scores = self.router.product(tokens, jnp.float32)
        best, chosen = jax.lax.top_k(scores, self.per_token)
        weights = jnp.exp(best - best[:, :1])
        # Written as additions, which XLA folds into what comes next, where a reduction would be its own launch.
        total = functools.reduce(operator.add, weights.T) if self.normalizes else jnp.exp(scores - best[:, :1]).sum(-1)
        if self.axis_name is not None:
            chosen -= jax.lax.axis_index(self.axis_name) * self.contract.stacking.experts
        stacks = [each.experts for each in self.expand], self.contract.experts
        y = route_experts(tokens, chosen, weights / total[:, None], *stacks, self.activation, self.target)
        if self.shared is not None and self.shared_gate is not None:
            share = self.shared.contract.own_share(self.shared.inner(Sum.of(tokens))[0])
            y += jax.nn.sigmoid(self.shared_gate.product(tokens, jnp.float32)) * share
        if self.axis_name is not None:
            y = jax.lax.psum(y, self.axis_name)
        return x.plus(y.reshape(*x.tokens, -1).astype(x.dtype))
