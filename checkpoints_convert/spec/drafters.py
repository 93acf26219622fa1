"""Drafters that were trained for one target model. Each is a few layers, given the target's streams."""

import dataclasses
from collections.abc import Iterator

from checkpoints_convert.spec.mixers import Delta
from checkpoints_convert.spec.model import ModelConfig, tensors
from checkpoints_convert.spec.tensor import Cut, Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterConfig(ModelConfig):
    """`vocab_size` is the target's. What it has no embeddings or head for, the target's serve.

    Attributes:
        taps: It is given the streams that enter these layers of the target. After the last comes the head's input.
        usual_count: Of drafts in a round.
        head_rows: If it has a head. With `maps_tokens`, a table says how far each row's token is from its number.
        first_layer: The number that its first layer has in the file.
    """

    taps: tuple[int, ...]
    target_width: int
    usual_count: int
    has_embeddings: bool = False
    head_rows: int | None = None
    maps_tokens: bool = False
    first_layer: int = 0

    @classmethod
    def around(cls, body: ModelConfig, names: dict[str, str], **own: object) -> "DrafterConfig":
        fields = {field.name: getattr(body, field.name) for field in dataclasses.fields(ModelConfig)}
        return cls(**fields | {"tie_word_embeddings": False} | own).named(names)  # type: ignore[arg-type]

    @property
    def head(self) -> Tensor:
        return super().head._replace(shape=(self.head_rows or self.vocab_size, self.hidden_size))

    def own_tensors(self) -> Iterator[Tensor]:
        """Those that an ordinary model does not have."""
        raise NotImplementedError

    def layer_tensors(self, index: int) -> Iterator[Tensor]:
        return self.layers[index].tensors(self.hidden_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MtpConfig(DrafterConfig):
    """A multi-token prediction head: one more layer of its model."""

    @classmethod
    def of(cls, target: ModelConfig, names: dict[str, str] | None = None, first_layer: int = 0) -> DrafterConfig:
        """Without `names`, its own tensors are called by their roles."""
        names = names or {role: role for role in ("draft.token_norm", "draft.hidden_norm", "draft.join")}
        layer = next((each for each in target.layers[::-1] if not isinstance(each.mixer, Delta)), target.layers[-1])
        own = {"taps": (len(target.layers),), "target_width": target.hidden_size, "first_layer": first_layer}
        return cls.around(target, names, layers=(layer,), usual_count=3, **own)

    def own_tensors(self) -> Iterator[Tensor]:
        yield from (Tensor(f"draft.{of}_norm", "norm", (self.hidden_size,)) for of in ("token", "hidden"))
        yield Tensor("draft.join", "linear", (self.hidden_size, 2 * self.hidden_size))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Eagle3Config(DrafterConfig):
    """Its first attention takes a token's embedding and the stream side by side.

    Attributes:
        feature_norms: The target's streams have no norm, one together, or one each.
        norms_residual: The first layer adds onto the stream after its norm.
        norms_output: The next draft is given the stream after the final norm.
    """

    feature_norms: int = 0
    norms_residual: bool = False
    norms_output: bool = False

    def own_tensors(self) -> Iterator[Tensor]:
        width = len(self.taps) * self.target_width
        for index in range(self.feature_norms):
            yield Tensor(f"draft.feature_norm.{index}", "norm", (width // self.feature_norms,))
        yield Tensor("draft.join", "linear", (self.hidden_size, width))
        yield Tensor("draft.hidden_norm", "norm", (self.hidden_size,))

    def layer_tensors(self, index: int) -> Iterator[Tensor]:
        for each in super().layer_tensors(index):
            is_doubled = index == 0 and each.role in ("q", "k", "v")
            yield each._replace(shape=(each.shape[0], 2 * self.hidden_size)) if is_doubled else each


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig(DrafterConfig):
    """It fills in a block of mask tokens in one pass. With a `markov_rank`, it is a DSpark.

    Attributes:
        causal: For each layer, whether a token of the block does not see the later ones.
        from_anchor: Each place predicts the next, so the block's first gives a draft too.
        scales_embeddings: It takes the target's embeddings with their scale.
    """

    mask_token: int
    causal: tuple[bool, ...]
    from_anchor: bool = False
    scales_embeddings: bool = False
    markov_rank: int = 0

    def own_tensors(self) -> Iterator[Tensor]:
        yield Tensor("draft.join", "linear", (self.hidden_size, len(self.taps) * self.target_width))
        yield Tensor("draft.hidden_norm", "norm", (self.hidden_size,))
        if self.markov_rank:
            yield Tensor("draft.markov_in", "embedding", (self.vocab_size, self.markov_rank), Cut("rows"))
            yield Tensor("draft.markov_out", "head", (self.head.shape[0], self.markov_rank), Cut("rows"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AssistantConfig(DrafterConfig):
    """Gemma 4's. Each layer's `lender` is a layer of the target.

    Attributes:
        clusters: If its tokens form so many equal clusters, only those of the best `chosen_clusters` are scored.
    """

    clusters: int = 0
    chosen_clusters: int = 0

    def __post_init__(self) -> None:
        if self.clusters and (self.vocab_size % self.clusters or self.chosen_clusters > self.clusters):
            raise ValueError(
                f"cannot choose {self.chosen_clusters} of {self.clusters} equal clusters of {self.vocab_size} tokens"
            )

    def own_tensors(self) -> Iterator[Tensor]:
        yield Tensor("draft.join", "linear", (self.hidden_size, 2 * self.target_width))
        yield Tensor("draft.out", "linear", (self.target_width, self.hidden_size))
        if self.clusters:
            yield Tensor("draft.clusters", "router", (self.clusters, self.hidden_size))
            yield Tensor("draft.ordering", "parameter", (self.vocab_size,), suffix="")


@tensors.register
def _(config: DrafterConfig) -> Iterator[Tensor]:
    names, width = config.names, config.hidden_size
    ends = [*config.own_tensors(), config.layers[-1].norms.tensor("final_norm", width)]
    if config.has_embeddings or config.tie_word_embeddings:
        ends.append(Tensor("embed_tokens", "embedding", (config.vocab_size, width), Cut("rows")))
    if config.head_rows and not config.tie_word_embeddings:
        ends.append(config.head)
    if config.maps_tokens:
        ends.append(Tensor("draft.offsets", "parameter", config.head.shape[:1], suffix=""))
    yield from (each._replace(path=names[each.role]) for each in ends)
    for index in range(len(config.layers)):
        for each in config.layer_tensors(index):
            yield each._replace(layer=index, path=f"{names['layers']}.{config.first_layer + index}.{names[each.role]}")
