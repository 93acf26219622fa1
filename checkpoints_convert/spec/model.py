"""Layers, and the model that they make up."""

import dataclasses
import functools
from collections.abc import Iterator
from types import UnionType
from typing import Self

from checkpoints_convert.spec.mixers import Attention, Delta, Index, Latent
from checkpoints_convert.spec.mlps import Dense, Experts
from checkpoints_convert.spec.names import USUAL_NAMES
from checkpoints_convert.spec.tensor import Cut, Tensor

MOST_LAYERS = 4096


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
    """With `scaled`, a number multiplies the whole stream at its end."""

    mixer: Attention | Latent | Delta
    mlp: Dense | Experts
    norms: Norms
    scaled: bool = False

    def tensors(self, width: int) -> Iterator[Tensor]:
        for name, part in (("mixer", self.mixer), ("mlp", self.mlp)):
            yield self.norms.tensor(f"{name}_norm", width)
            yield from part.tensors(width)
            if self.norms.outputs:
                yield self.norms.tensor(f"{name}_out_norm", width)
        if self.scaled:
            yield Tensor("layer_scale", "parameter", (1,), suffix="")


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
    # If each layer has an embedding of its own, which it gates and adds after its MLP, the size of that.
    layer_input_size: int | None = None
    # The roles whose names are not the usual ones, in order. `named` sets it.
    renamed: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    # Where it was loaded from. Models that differ only in this share their compiled programs.
    name_or_path: str | None = dataclasses.field(default=None, compare=False, repr=False)
    revision: str | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        for index, mixer in self.attention.items():
            if isinstance(mixer, Attention) and mixer.lender is not None:
                lender = self.layers[mixer.lender].mixer if mixer.lender < index else None
                if not isinstance(lender, Attention) or not lender.can_lend_to(mixer):
                    raise ValueError(f"layer {index} cannot see the keys and values of layer {mixer.lender}")

    num_hidden_layers = property(lambda self: len(self.layers))
    num_attention_heads = property(lambda self: self._largest("heads", Attention | Latent))
    num_key_value_heads = property(lambda self: self._largest("kv_heads", Attention | Latent))
    head_dim = property(lambda self: self._largest("head_size", Attention | Latent))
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
    def attention(self) -> dict[int, Attention | Latent]:
        """The mixers of the layers that see keys and values, by their numbers."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if not isinstance(layer.mixer, Delta)}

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

    def named(self, names: dict[str, str]) -> Self:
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

    def _largest(self, size: str, kind: type | UnionType) -> int:
        parts = (part for layer in self.layers for part in (layer.mixer, layer.mlp, getattr(layer.mlp, "shared", None)))
        return max((getattr(part, size) for part in parts if isinstance(part, kind)), default=0)


@functools.singledispatch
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
    own_input = []
    if size := config.layer_input_size:
        of_all = size * len(config.layers)
        yield from outside(Tensor("layer_embeddings", "embedding", (config.vocab_size, of_all), head.cut))
        yield from outside(Tensor("layer_projection", "linear", (of_all, width), delicate=True))
        yield from outside(Tensor("layer_projection_norm", "norm", (size,)))
        own_input = [Tensor("input.gate", "linear", (size, width)), Tensor("input.out", "linear", (width, size))]
        own_input.append(Tensor("input.out_norm", "norm", (width,)))
    for index, layer in enumerate(config.layers):
        for tensor in (*layer.tensors(width), *own_input):
            yield tensor._replace(layer=index, path=f"{names['layers']}.{index}.{names[tensor.role]}")
    if config.final_norm:
        yield from outside(config.layers[-1].norms.tensor("final_norm", width))
    if not config.tie_word_embeddings:
        yield head
