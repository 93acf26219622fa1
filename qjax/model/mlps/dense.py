"""An MLP that every token takes."""

from flax import nnx

from pallas_kernels import Sum
from qjax.model.linear import Weight
from qjax.model.projections import ColumnParallel, RowParallel


class Dense(nnx.Module):
    def __init__(self, expand: ColumnParallel, contract: RowParallel, *, activation: str, gated: bool) -> None:
        self.expand = expand
        self.contract = contract
        self.activation = activation
        self.gated = gated

    def __call__(self, x: Sum) -> Sum:
        """The stream that `x` was normed from, plus this MLP's change."""
        inner, x = self.expand(x)
        return self.contract(self.activated(inner), onto=x)

    @property
    def first_weights(self) -> list[Weight]:
        return [part.weight for part in self.expand.parts]

    def activated(self, inner: Sum) -> Sum:
        return inner.activated(self.activation, gated=self.gated)
