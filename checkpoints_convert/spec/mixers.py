"""The parts of a layer that look at earlier tokens."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, ClassVar

from checkpoints_convert.spec.tensor import Cut, Tensor, side_by_side

Index = Annotated[int, "may be 0"]

# These limits keep a damaged count from allocating a huge table.
LARGEST_HEAD, MOST_TAPS = 4096, 64
LATENT_NORM_EPS = 1e-6


@dataclasses.dataclass(frozen=True)
class Rope:
    """Radians per position for each of n pairs (i, i + n), with any scaling applied. The rest of a head stays still.

    Attributes:
        magnitude: Multiplies the cosines and sines.
        short_frequencies: longrope's other set, for a model whose context is at most `short_context`.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    magnitude: float = 1.0
    short_frequencies: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    short_context: int | None = None

    def __post_init__(self) -> None:
        if len(self.short_frequencies or ()) != (len(self.frequencies) if self.short_context else 0):
            raise ValueError("short_context and short_frequencies go together, with as many as there are frequencies")

    def for_context(self, context: int) -> tuple[float, ...]:
        is_short = context <= (self.short_context or 0)
        return self.short_frequencies if is_short and self.short_frequencies else self.frequencies


@dataclasses.dataclass(frozen=True)
class Sharpening:
    """Queries are multiplied by `1 + strength * ln(1 + position // period)`."""

    strength: float
    period: int


@dataclasses.dataclass(frozen=True)
class Attention:
    """Softmax attention.

    Attributes:
        window: A token sees only this many: itself and those just before it.
        scale: Multiplies the scores. None means head_size ** -0.5.
        soft_cap: A cap c turns a score x into c * tanh(x / c).
        qk_norm: Each head's query and key have a norm.
        gated: Each head's query is followed by as many gates, whose sigmoids multiply its output.
        sinks: Each head has one more score in its softmax, which has no value.
        value_norm: Each value has an RMS norm with no weight.
        keys_are_values: The values are the keys before their norm and rotation.
        lender: The earlier layer whose keys and values it sees, if it has none of its own.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None = None
    window: int | None = None
    scale: float | None = None
    soft_cap: float | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    gated: bool = False
    sinks: bool = False
    sharpening: Sharpening | None = None
    value_norm: bool = False
    keys_are_values: bool = False
    lender: Index | None = None

    def __post_init__(self) -> None:
        if self.sharpening and self.qk_norm:
            raise ValueError("a norm of the queries would undo their sharpening")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} attention heads cannot share {self.kv_heads} key/value heads evenly")
        if self.head_size % 2 or not 0 < self.head_size <= LARGEST_HEAD:
            raise ValueError(f"the head size is {self.head_size}, but must be even and between 2 and {LARGEST_HEAD}")
        if self.rope and not 0 < 2 * (pairs := len(self.rope.frequencies)) <= self.head_size:
            raise ValueError(f"a head of {self.head_size} cannot have {pairs} rotary frequencies")

    def tensors(self, width: int) -> Iterator[Tensor]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        q = Tensor("q", "linear", (queries * (1 + self.gated), width), Cut("rows", self.heads), self.qkv_bias)
        k = Tensor("k", "linear", (keys, width), Cut("rows", self.kv_heads, repeats=True), self.qkv_bias)
        own = (q, k, k._replace(role="v"))[: 1 if self.lender is not None else 3 - self.keys_are_values]
        yield from side_by_side("qkv", *own)
        if self.qk_norm:
            yield from (Tensor(f"{each.role}_norm", "norm", (self.head_size,)) for each in own[:2])
        if self.sinks:
            yield Tensor("sinks", "parameter", (self.heads,), q.cut, suffix="")
        yield Tensor("o", "linear", (width, queries), Cut("columns", self.heads), self.out_bias)

    def can_lend_to(self, other: "Attention") -> bool:
        return self.lender is None and all(
            getattr(self, name) == getattr(other, name) for name in ("kv_heads", "head_size", "window")
        )


@dataclasses.dataclass(frozen=True)
class Latent:
    """Softmax attention whose keys and values all follow from one `latent` for each token.

    A head's query and key have `still_size` elements, and then the rotated ones, for which all heads share a key.
    Only that key and the latent are cached, as one head.

    Attributes:
        query_latent: The queries come through a latent of this size too.
        interleaved: Neighbours are rotated together, not halves.
        split: What gives the keys is stored apart from what gives the values, with each head's part transposed.
    """

    heads: int
    latent: int
    still_size: int
    value_size: int
    rope: Rope
    scale: float
    query_latent: int | None = None
    interleaved: bool = True
    split: bool = False
    bias: bool = False

    kv_heads: ClassVar[int] = 1
    window: ClassVar[None] = None
    soft_cap: ClassVar[None] = None
    lender: ClassVar[None] = None
    sinks: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if max(self.heads, self.head_size, self.still_size, self.value_size) > LARGEST_HEAD:
            raise ValueError(f"latent attention's heads may number {LARGEST_HEAD} at most, and be that large")

    @property
    def head_size(self) -> int:
        """As it is cached."""
        return 2 * len(self.rope.frequencies) + self.latent

    def tensors(self, width: int) -> Iterator[Tensor]:
        def by_heads(role: str, rows: int, columns: int) -> Tensor:
            return Tensor(role, "linear", (self.heads * rows, columns), Cut("rows", self.heads))

        query_size = self.still_size + self.head_size - self.latent
        if self.query_latent:
            yield Tensor("latent.q_down", "linear", (self.query_latent, width), biased=self.bias)
            yield Tensor("latent.q_norm", "norm", (self.query_latent,))
        yield by_heads("latent.q_up" if self.query_latent else "q", query_size, self.query_latent or width)
        yield Tensor("latent.kv_down", "linear", (self.head_size, width), biased=self.bias)
        yield Tensor("latent.kv_norm", "norm", (self.latent,))
        if self.split:
            yield by_heads("latent.k_up", self.latent, self.still_size)
            yield by_heads("latent.v_up", self.value_size, self.latent)
        else:
            yield by_heads("latent.kv_up", self.still_size + self.value_size, self.latent)
        yield Tensor("o", "linear", (width, self.heads * self.value_size), Cut("columns", self.heads), self.bias)


@dataclasses.dataclass(frozen=True)
class Delta:
    """A gated delta net: a short convolution, and then a matrix for each value head that every token updates.

    Consecutive value heads share a key head, which has a query too.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly")
        if max(self.value_heads, self.key_size, self.value_size) > LARGEST_HEAD:
            raise ValueError(f"a delta net's heads may number {LARGEST_HEAD} at most, and be that large")
        if not 2 <= self.taps <= MOST_TAPS:
            raise ValueError(f"the convolution has {self.taps} taps, but must have between 2 and {MOST_TAPS}")

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size

    def tensors(self, width: int) -> Iterator[Tensor]:
        heads, values, channels = Cut("rows", self.key_heads), self.channels[2], sum(self.channels)
        qkv = Tensor("delta.qkv", "linear", (channels, width), heads._replace(sections=self.channels))
        yield from side_by_side("delta.qkvz", qkv, Tensor("delta.z", "linear", (values, width), heads))
        b = Tensor("delta.b", "linear", (self.value_heads, width), heads, delicate=True)
        yield from side_by_side("delta.ba", b, b._replace(role="delta.a"))
        yield Tensor("delta.conv", "parameter", (channels, self.taps), qkv.cut)
        for role in ("delta.log_rate", "delta.step_bias"):
            yield Tensor(role, "parameter", (self.value_heads,), heads, suffix="")
        yield Tensor("delta.norm", "parameter", (self.value_size,))
        yield Tensor("delta.out", "linear", (width, values), Cut("columns", self.key_heads))
