"""The parts of a layer that take each token by itself."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from checkpoints_convert.spec.tensor import Cut, Tensor, side_by_side

Activation = Literal["silu", "relu", "gelu", "gelu_tanh"]
MOST_EXPERTS = 4096


@dataclasses.dataclass(frozen=True)
class Dense:
    """An MLP that every token takes."""

    size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False

    def tensors(self, width: int, prefix: str = "") -> Iterator[Tensor]:
        up = Tensor(f"{prefix}up", "linear", (self.size, width), Cut("rows", self.size), self.bias)
        yield from side_by_side(f"{prefix}gate_up", up._replace(role=f"{prefix}gate"), up) if self.gated else [up]
        yield Tensor(f"{prefix}down", "linear", (width, self.size), Cut("columns", self.size), self.bias)


@dataclasses.dataclass(frozen=True)
class Clipping:
    """`(up + 1) * gate * sigmoid(slope * gate)`, with gates at most `limit`, and ups within it on both sides."""

    limit: float
    slope: float


@dataclasses.dataclass(frozen=True)
class Groups:
    """Experts are weighed by sigmoids, and chosen by those plus a bias.

    They form `count` consecutive groups. Only the best `per_token` are chosen from, by their two best experts.
    """

    count: int
    per_token: int


@dataclasses.dataclass(frozen=True)
class Experts:
    """A router picks `per_token` of `count` gated MLPs. Unless there are `groups`, its softmax weighs them.

    Attributes:
        normalizes: The chosen experts' weights are scaled to sum to 1.
        factor: Then multiplies them.
        shared: An MLP that every token takes as well. With `weighs_shared`, a sigmoid weighs it.
        clipping: Takes the place of the activation.
        bias: Of the router and of each expert.
        own_norms: The router and the experts each norm the stream themselves, and each expert has a factor. The
            experts' sum and the shared MLP's output each have a norm.
    """

    count: int
    per_token: int
    size: int
    activation: Activation = "silu"
    normalizes: bool = False
    shared: Dense | None = None
    weighs_shared: bool = True
    factor: float = 1.0
    groups: Groups | None = None
    clipping: Clipping | None = None
    bias: bool = False
    own_norms: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.per_token <= self.count <= MOST_EXPERTS:
            raise ValueError(
                f"cannot choose {self.per_token} of {self.count} experts, of which there may be {MOST_EXPERTS}"
            )
        if groups := self.groups:
            size, left = divmod(self.count, groups.count)
            if left or groups.per_token > groups.count or size * groups.per_token < self.per_token:
                raise ValueError(
                    f"cannot choose {self.per_token} of {self.count} experts "
                    f"from {groups.per_token} of {groups.count} equal groups"
                )
        if self.own_norms and (self.shared is None or self.weighs_shared):
            raise ValueError("experts with their own norms need a shared MLP that is not weighed")

    def tensors(self, width: int) -> Iterator[Tensor]:
        yield Tensor("router", "router", (self.count, width), biased=self.bias)
        if self.groups:
            yield Tensor("choice_bias", "parameter", (self.count,), suffix="")
        for each in Dense(self.size, bias=self.bias).tensors(width, "experts."):
            shape = self.count * each.shape[0], each.shape[1]
            yield each._replace(kind="experts", shape=shape, cut=Cut("experts"), experts=self.count)
        if self.shared is not None:
            yield from [Tensor("shared_gate", "router", (1, width))] * self.weighs_shared
            yield from self.shared.tensors(width, "shared.")
        if self.own_norms:
            yield Tensor("router_norm", "norm", (width,), suffix="")
            yield Tensor("expert_scales", "parameter", (self.count,), suffix="")
            yield from (
                Tensor(role, "norm", (width,)) for role in ("experts_norm", "experts_out_norm", "shared_out_norm")
            )
