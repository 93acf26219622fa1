"""One weight of a model, and how devices share it."""

import itertools
from typing import Literal, NamedTuple


class Cut(NamedTuple):
    """How devices share a tensor: by whole `pieces` of an axis, such as heads, or else anywhere, with padding.

    With `repeats`, there may be more devices than pieces, and neighbours then hold the same one. Rows that are
    `sections` of these sizes, one after another, have so many pieces in each.
    """

    axis: Literal["rows", "columns", "experts"]
    pieces: int | None = None
    repeats: bool = False
    sections: tuple[int, ...] = ()

    def allows(self, devices: int) -> bool:
        return self.pieces is None or self.pieces % devices == 0 or (self.repeats and devices % self.pieces == 0)

    def parts(self, devices: int) -> int:
        return min(devices, self.pieces) if self.pieces and self.repeats else devices


WHOLE = Cut("rows", 1, repeats=True)


class Fused(NamedTuple):
    """Where a matrix starts among the `total` rows of one that some files hold instead. For experts, of each."""

    role: str
    start: int
    total: int


class Tensor(NamedTuple):
    """A weight, with any bias beside it.

    Attributes:
        role: What its part calls it, in every family and format.
        kind: A "router" is a small linear layer that weighs experts. "experts" is a stack with the rows of all.
            A "parameter" is a few floats, which its part uses as they are.
        biased: Whether it must have a bias. A layer's other linear tensors may have one.
        experts: How many a stack has.
        layer: None outside the layers.
        path: Its Hugging Face name, less the `suffix`.
        delicate: Quantizing on load leaves it alone, since it is small and a small error in it goes far.
    """

    role: str
    kind: Literal["linear", "head", "router", "experts", "embedding", "positions", "norm", "parameter"]
    shape: tuple[int, ...]
    cut: Cut = WHOLE
    biased: bool = False
    experts: int = 1
    fused: Fused | None = None
    layer: int | None = None
    path: str = ""
    suffix: str = ".weight"
    delicate: bool = False

    @property
    def name(self) -> str:
        return self.path + self.suffix

    @property
    def fused_path(self) -> str:
        """Of the matrix that holds it and its neighbours, such as "model.layers.0.mlp.gate_up_proj"."""
        return f"{self.path.rpartition('.')[0]}.{self.fused.role.split('.')[-1]}_proj" if self.fused else self.path

    @property
    def multiplies(self) -> bool:
        return self.kind in ("linear", "head", "router", "experts")

    @property
    def unstacked(self) -> list[str]:
        """The path of each expert, such as "model.layers.0.mlp.experts.3.up_proj". Any other tensor has its own."""
        parent, _, name = self.path.rpartition(".")
        return [f"{parent}.{index}.{name}" for index in range(self.experts)] if self.kind == "experts" else [self.path]


def side_by_side(role: str, *parts: Tensor) -> list[Tensor]:
    *starts, total = itertools.accumulate((part.shape[0] // part.experts for part in parts), initial=0)
    return [part._replace(fused=Fused(role, start, total)) for part, start in zip(parts, starts, strict=True)]
