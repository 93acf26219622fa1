"""What a decoder computes and which tensors that takes, whichever file described it.

Saved models hold these classes field by field, so a field keeps its name, and a new one has a neutral default.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

Activation = Literal["silu", "relu", "gelu", "gelu_tanh"]
Index = Annotated[int, "may be 0"]

# These limits keep a damaged count from allocating a huge table.
MOST_LAYERS = MOST_EXPERTS = LARGEST_HEAD = 4096
MOST_TAPS = 64

# Each role's usual Hugging Face path. Those from "mixer_norm" on lie under a layer.
USUAL_NAMES = {
    "layers": "model.layers",
    "embed_tokens": "model.embed_tokens",
    "embed_positions": "model.embed_positions",
    "project_in": "model.project_in",
    "project_out": "model.project_out",
    "final_norm": "model.norm",
    "lm_head": "lm_head",
    "mixer_norm": "input_layernorm",
    "mixer_out_norm": "post_attention_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
    **{role: f"self_attn.{role}_proj" for role in "qkvo"},
    **{role: f"self_attn.{role}" for role in ("q_norm", "k_norm")},
    **{f"delta.{role}": f"linear_attn.in_proj_{role}" for role in ("qkv", "z", "b", "a")},
    "delta.conv": "linear_attn.conv1d",
    "delta.log_rate": "linear_attn.A_log",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta.norm": "linear_attn.norm",
    "delta.out": "linear_attn.out_proj",
    **{
        prefix + role: f"{parent}.{role}_proj"
        for prefix, parent in (("", "mlp"), ("experts.", "mlp.experts"), ("shared.", "mlp.shared_expert"))
        for role in ("gate", "up", "down")
    },
    "router": "mlp.gate",
    "shared_gate": "mlp.shared_expert_gate",
}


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
    def multiplies(self) -> bool:
        return self.kind in ("linear", "head", "router", "experts")

    @property
    def unstacked(self) -> list[str]:
        """The path of each expert, such as "model.layers.0.mlp.experts.3.up_proj". Any other tensor has its own."""
        parent, _, name = self.path.rpartition(".")
        return [f"{parent}.{index}.{name}" for index in range(self.experts)] if self.kind == "experts" else [self.path]


def _side_by_side(role: str, *parts: Tensor) -> list[Tensor]:
    *starts, total = itertools.accumulate((part.shape[0] // part.experts for part in parts), initial=0)
    return [part._replace(fused=Fused(role, start, total)) for part, start in zip(parts, starts, strict=True)]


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
class Attention:
    """Softmax attention.

    Attributes:
        window: A token sees only this many: itself and those just before it.
        scale: Multiplies the scores. None means head_size ** -0.5.
        soft_cap: A cap c turns a score x into c * tanh(x / c).
        qk_norm: Each head's query and key have a norm.
        gated: Each head's query is followed by as many gates, whose sigmoids multiply its output.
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

    def __post_init__(self) -> None:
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
        yield from _side_by_side("qkv", q, k, k._replace(role="v"))
        if self.qk_norm:
            yield from (Tensor(role, "norm", (self.head_size,)) for role in ("q_norm", "k_norm"))
        yield Tensor("o", "linear", (width, queries), Cut("columns", self.heads), self.out_bias)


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
        yield from _side_by_side("delta.qkvz", qkv, Tensor("delta.z", "linear", (values, width), heads))
        b = Tensor("delta.b", "linear", (self.value_heads, width), heads, delicate=True)
        yield from _side_by_side("delta.ba", b, b._replace(role="delta.a"))
        yield Tensor("delta.conv", "parameter", (channels, self.taps), qkv.cut)
        for role in ("delta.log_rate", "delta.step_bias"):
            yield Tensor(role, "parameter", (self.value_heads,), heads, suffix="")
        yield Tensor("delta.norm", "parameter", (self.value_size,))
        yield Tensor("delta.out", "linear", (width, values), Cut("columns", self.key_heads))


@dataclasses.dataclass(frozen=True)
class Dense:
    """An MLP that every token takes."""

    size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False

    def tensors(self, width: int, prefix: str = "") -> Iterator[Tensor]:
        up = Tensor(f"{prefix}up", "linear", (self.size, width), Cut("rows", self.size), self.bias)
        yield from _side_by_side(f"{prefix}gate_up", up._replace(role=f"{prefix}gate"), up) if self.gated else [up]
        yield Tensor(f"{prefix}down", "linear", (width, self.size), Cut("columns", self.size), self.bias)


@dataclasses.dataclass(frozen=True)
class Experts:
    """A router picks `per_token` of `count` gated MLPs, and its softmax weighs them.

    Attributes:
        normalizes: The chosen experts' weights are scaled to sum to 1.
        shared: An MLP that every token takes as well, weighed by a sigmoid.
    """

    count: int
    per_token: int
    size: int
    activation: Activation = "silu"
    normalizes: bool = False
    shared: Dense | None = None

    def __post_init__(self) -> None:
        if not 0 < self.per_token <= self.count <= MOST_EXPERTS:
            raise ValueError(
                f"cannot choose {self.per_token} of {self.count} experts, of which there may be {MOST_EXPERTS}"
            )

    def tensors(self, width: int) -> Iterator[Tensor]:
        yield Tensor("router", "router", (self.count, width))
        for each in Dense(self.size).tensors(width, "experts."):
            shape = self.count * each.shape[0], each.shape[1]
            yield each._replace(kind="experts", shape=shape, cut=Cut("experts"), experts=self.count)
        if self.shared is not None:
            yield Tensor("shared_gate", "router", (1, width))
            yield from self.shared.tensors(width, "shared.")


@dataclasses.dataclass(frozen=True)
class Norms:
    """How all of a layer's norms compute, and where they lie.

    Attributes:
        centred: A layer norm, with a bias, in place of an RMS norm.
        adds_one: They multiply by 1 + weight.
        before: False puts each after its residual sum, not before its part.
        outputs: The output of the mixer and of the MLP has a norm too, before the residual sum.
    """

    eps: float
    centred: bool = False
    adds_one: bool = False
    before: bool = True
    outputs: bool = False

    def tensor(self, role: str, width: int) -> Tensor:
        return Tensor(role, "norm", (width,), biased=self.centred)


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    mixer: Attention | Delta
    mlp: Dense | Experts
    norms: Norms

    def tensors(self, width: int) -> Iterator[Tensor]:
        for name, part in (("mixer", self.mixer), ("mlp", self.mlp)):
            yield self.norms.tensor(f"{name}_norm", width)
            yield from part.tensors(width)
            if self.norms.outputs:
                yield self.norms.tensor(f"{name}_out_norm", width)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Sizes keep the names of Llama's `config.json`. Where layers differ in one, it is the largest."""

    model_type: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...] = dataclasses.field(repr=False)
    max_position_embeddings: int
    # The longest context that scaled RoPE reaches on request, if that is beyond `max_position_embeddings`.
    extended_context: int | None = None
    tie_word_embeddings: bool = False
    # The checkpoint's own float type, or None if it has none (GGUF).
    dtype: str | None = None
    # It computes as the last layer's norms do.
    final_norm: bool = True
    # The embeddings' width, if they are projected to the model's and back.
    word_embed_proj_dim: int | None = None
    # If there are learned positions, the row of their table at which they start.
    position_offset: Index | None = None
    embedding_scale: float = 1.0
    logit_soft_cap: float | None = None
    # The roles whose names are not the usual ones, in order. `named` sets it.
    renamed: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    # Where it was loaded from. Models that differ only in this share their compiled programs.
    name_or_path: str | None = dataclasses.field(default=None, compare=False, repr=False)
    revision: str | None = dataclasses.field(default=None, compare=False, repr=False)

    num_hidden_layers = property(lambda self: len(self.layers))
    num_attention_heads = property(lambda self: self._largest("heads", Attention))
    num_key_value_heads = property(lambda self: self._largest("kv_heads", Attention))
    head_dim = property(lambda self: self._largest("head_size", Attention))
    intermediate_size = property(lambda self: self._largest("size", Dense) or self.moe_intermediate_size)
    num_experts = property(lambda self: self._largest("count", Experts))
    num_experts_per_tok = property(lambda self: self._largest("per_token", Experts))
    moe_intermediate_size = property(lambda self: self._largest("size", Experts))

    @property
    def names(self) -> dict[str, str]:
        return USUAL_NAMES | dict(self.renamed)

    @property
    def longest_context(self) -> int:
        return self.extended_context or self.max_position_embeddings

    @property
    def attention(self) -> dict[int, Attention]:
        """The mixers of the layers that have keys and values, by their numbers."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    @property
    def short_rope_context(self) -> int | None:
        return next(filter(None, (each.rope.short_context for each in self.attention.values() if each.rope)), None)

    @property
    def head(self) -> Tensor:
        """`tensors` leaves it out if its weight is the embeddings'."""
        shape = self.vocab_size, self.word_embed_proj_dim or self.hidden_size
        return Tensor("lm_head", "head", shape, Cut("rows"), path=self.names["lm_head"])

    def norms_of(self, tensor: Tensor) -> Norms:
        return self.layers[-1 if tensor.layer is None else tensor.layer].norms

    def weight_name(self, tensor: Tensor) -> str:
        is_tied = tensor.kind == "head" and self.tie_word_embeddings
        return f"{self.names['embed_tokens']}.weight" if is_tied else tensor.name

    def named(self, names: dict[str, str]) -> "ModelConfig":
        return dataclasses.replace(self, renamed=tuple(sorted((self.names | names).items() - USUAL_NAMES.items())))

    def for_context(self, length: int | None) -> "ModelConfig":
        """As set up for sequences of `length` tokens, by default for its own context. No later choice is lost.

        That chooses longrope's set, once, so that no result depends on a request's length or on how it is cut up.
        """
        length, longest = length or self.max_position_embeddings, self.longest_context
        if (short := self.short_rope_context) is not None and length <= short:
            context = min(short, longest)
        else:
            context = self.max_position_embeddings if length <= self.max_position_embeddings else longest
        extended = longest if longest > context else None
        return dataclasses.replace(self, max_position_embeddings=context, extended_context=extended)

    def _largest(self, size: str, kind: type) -> int:
        parts = (part for layer in self.layers for part in (layer.mixer, layer.mlp, getattr(layer.mlp, "shared", None)))
        return max((getattr(part, size) for part in parts if isinstance(part, kind)), default=0)


def tensors(config: ModelConfig) -> Iterator[Tensor]:
    """Every weight of the model, in the order in which it runs."""
    names, width, head = config.names, config.hidden_size, config.head

    def outside(*each: Tensor) -> Iterator[Tensor]:
        return (tensor._replace(path=names[tensor.role]) for tensor in each)

    yield from outside(head._replace(role="embed_tokens", kind="embedding"))
    if narrow := config.word_embed_proj_dim:
        yield from outside(Tensor("project_in", "linear", (width, narrow)))
        yield from outside(Tensor("project_out", "linear", (narrow, width)))
    if config.position_offset is not None:
        rows = config.max_position_embeddings + config.position_offset
        yield from outside(Tensor("embed_positions", "positions", (rows, width), Cut("rows")))
    for index, layer in enumerate(config.layers):
        for tensor in layer.tensors(width):
            yield tensor._replace(layer=index, path=f"{names['layers']}.{index}.{names[tensor.role]}")
    if config.final_norm:
        yield from outside(config.layers[-1].norms.tensor("final_norm", width))
    if not config.tie_word_embeddings:
        yield head
