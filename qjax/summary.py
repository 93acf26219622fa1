"""What a loaded model is made of, and where each part runs."""

import dataclasses
import html
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Float32, Shaped

from checkpoints_convert.checkpoint import Sparsity
from checkpoints_convert.model_config import ModelConfig
from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.arrays import AnyArray
from pallas_kernels.grid import Grid, product
from pallas_kernels.quantizers import InputQuantizer

COLUMNS = ("layer", "count", "shape", "source", "weights", "inputs", "kernel", "size")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclasses.dataclass(frozen=True, eq=False)
class Quantization:
    """How a layer's weights or inputs are rounded: the fields of a `Scheme`, and the stored numbers."""

    bits: int
    type: str
    dtype: np.dtype
    strategy: str
    group_size: int | None
    block_size: tuple[int, int] | None
    symmetric: bool
    dynamic: bool
    _shape: tuple[int, int] = dataclasses.field(repr=False)
    _scale_factors: tuple[Grid, ...] = dataclasses.field(repr=False)
    _zero_point: Grid | None = dataclasses.field(repr=False)
    _scale_divides: bool = dataclasses.field(default=False, repr=False)

    @classmethod
    def of_weights(cls, weight: QuantizedArray) -> "Quantization":
        described = cls._of(weight.scheme, weight.shape, weight.scale, weight.zero_point)
        return dataclasses.replace(described, _scale_divides=weight.scale_divides)

    @classmethod
    def of_inputs(cls, inputs: InputQuantizer) -> "Quantization":
        one = (1, 1)
        shape = (1 if inputs.scale is None else inputs.scale.size, 1)  # a stack has a scale for each expert
        scale = () if inputs.scale is None else (Grid.over(shape, one, inputs.scale),)
        zero_point = None if inputs.zero_point is None else Grid.over(shape, one, inputs.zero_point)
        return cls._of(inputs.scheme, shape, scale, zero_point)

    @classmethod
    def _of(
        cls, scheme: Scheme, shape: tuple[int, int], scale: tuple[Grid, ...], zero_point: Grid | None
    ) -> "Quantization":
        # Copies, since a view would keep a device buffer or a whole file alive.
        scale, zero_point = jax.tree.map(np.array, (scale, zero_point))
        fields = dataclasses.asdict(scheme)
        return cls(**fields, dtype=scheme.dtype, _shape=shape, _scale_factors=scale, _zero_point=zero_point)

    def _split(self, count: int) -> list["Quantization"]:
        if not self._scale_factors:
            return [self] * count
        rows = self._shape[0] // count

        def parts(grid: Grid) -> list[Grid]:
            fine = grid.refine(self._shape, (math.gcd(grid.block[0], rows), grid.block[1]))
            return [Grid(values, fine.block) for values in fine.values.reshape(count, -1, fine.values.shape[1])]

        zero_points = [None] * count if self._zero_point is None else parts(self._zero_point)
        return [
            dataclasses.replace(self, _shape=(rows, self._shape[1]), _scale_factors=factors, _zero_point=zero_point)
            for factors, zero_point in zip(zip(*map(parts, self._scale_factors), strict=True), zero_points, strict=True)
        ]

    @property
    def scale(self) -> Float32[np.ndarray, "..."] | None:
        """`[row blocks, column blocks]`, or a scalar for the strategy "tensor". None if it is dynamic."""
        if not self._scale_factors:
            return None
        rows, columns = (min(factor.block[axis] for factor in self._scale_factors) for axis in (0, 1))
        return self._shaped(product(self._scale_factors, self._shape, (rows, columns), self._scale_divides))

    @property
    def zero_point(self) -> Shaped[np.ndarray, "..."] | None:
        """Shaped like `scale`. None if none is stored."""
        return None if self._zero_point is None else self._shaped(self._zero_point.values)

    def _shaped(self, values: AnyArray) -> np.ndarray:
        return np.asarray(values).reshape(() if self.strategy == "tensor" and values.size == 1 else values.shape)

    def __str__(self) -> str:
        words = [f"{'int' if self.type == 'int' else 'fp'}{self.bits}", self.strategy]
        if self.group_size:
            words.append(str(self.group_size))
        if self.block_size:
            words.append(_dimensions(self.block_size))
        if not self.symmetric:
            words.append("asymmetric")
        if self.dynamic:
            words.append("dynamic")
        return " ".join(words)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerSummary:
    """One linear layer, as the checkpoint has it.

    Attributes:
        source: Its stored form, such as "Q4_K".
        kernel: "pallas" or "xla".
        reason: Why it is not on a kernel, if it is not.
        weights: None for float weights.
        inputs: None if the input is not rounded.
        nbytes: The weight's bytes, before any padding.
        sparsity: How the file stored a sparse weight, which runs as a dense one.
    """

    source: str
    kernel: str
    reason: str | None
    weights: Quantization | None
    inputs: Quantization | None
    shape: tuple[int, ...]
    nbytes: int
    sparsity: Sparsity | None = None
    blocks: tuple[tuple[int, int], ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def of(
        cls,
        source: str,
        weight: QuantizedArray | Shaped[AnyArray, "N K"],
        inputs: InputQuantizer | None,
        kernel: str,
        reason: str | None,
        sparsity: Sparsity | None = None,
    ) -> "LayerSummary":
        """Describe a canonical weight. The result does not keep its codes alive."""
        return cls(
            source=source,
            kernel=kernel,
            reason=reason,
            sparsity=sparsity,
            blocks=tuple(grid.block for grid in weight.grids) if isinstance(weight, QuantizedArray) else (),
            weights=Quantization.of_weights(weight) if isinstance(weight, QuantizedArray) else None,
            inputs=None if inputs is None else Quantization.of_inputs(inputs),
            shape=tuple(weight.shape),
            nbytes=weight.nbytes,
        )

    def split(self, count: int) -> list["LayerSummary"]:
        """Each expert of a stack."""
        one = dataclasses.replace(self, shape=(self.shape[0] // count, self.shape[1]), nbytes=self.nbytes // count)
        weights, inputs = ([None] * count if q is None else q._split(count) for q in (self.weights, self.inputs))
        return [dataclasses.replace(one, weights=w, inputs=x) for w, x in zip(weights, inputs, strict=True)]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary:
    """Prints as a table, in HTML in a notebook.

    Attributes:
        weight_bytes: All parameters, as the device holds them.
        attention: The backend for "prefill", for "later chunks", which follow cached tokens, and for "decode".
        layers: Each linear layer, by its unfused Hugging Face path. Each expert has its own.
    """

    config: ModelConfig
    dtype: np.dtype
    weight_bytes: int
    kv_cache_dtype: str
    k_scales: Float32[np.ndarray, "layers kv_heads"]
    v_scales: Float32[np.ndarray, "layers kv_heads"]
    attention: Mapping[str, str]
    layers: Mapping[str, LayerSummary]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [COLUMNS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, tuple("-" * width for width in widths))
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        footnotes = [textwrap.fill(note, max(len(table[1]), 80)) for note in self._footnotes()]
        return "\n".join([*self._heading(), "", *table, "", *footnotes]).rstrip()

    def _repr_html_(self) -> str:
        def tags(name: str, texts: list[str] | tuple[str, ...]) -> str:
            return "".join(f'<{name} style="text-align: left">{html.escape(text)}</{name}>' for text in texts)

        body = "".join(f"<tr>{tags('td', row)}</tr>" for row in self._rows())
        table = f"<table><thead><tr>{tags('th', COLUMNS)}</tr></thead><tbody>{body}</tbody></table>"
        return f"<div>{tags('div', self._heading())}{table}{tags('div', self._footnotes())}</div>"

    def _heading(self) -> list[str]:
        config = self.config
        cache = self.kv_cache_dtype
        scales = np.stack([self.k_scales, self.v_scales])
        if cache.startswith("fp8"):
            low, high = scales.min(), scales.max()
            cache += f", scales {low:.3g}" + ("" if low == high else f" to {high:.3g}")
        return [
            f"{config.model_type}: {config.num_hidden_layers} layers, width {config.hidden_size}, "
            f"{config.num_attention_heads} heads ({config.num_key_value_heads} KV) of {config.head_dim}, "
            f"vocabulary {config.vocab_size}",
            *_traits(config),
            f"weights: {format_bytes(self.weight_bytes)}; activations: {np.dtype(self.dtype).name}; cache: {cache}",
            "attention: " + ", ".join(f"{backend} for {phase}" for phase, backend in self.attention.items()),
        ]

    def _rows(self) -> list[tuple[str, ...]]:
        """One row for the layers that differ only in their number."""
        groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for path, layer in self.layers.items():
            rounding = (str(layer.weights or "-"), str(layer.inputs or "-"))
            key = (_LAYER_NUMBER.sub("*", path), _dimensions(layer.shape), layer.source, *rounding, layer.kernel)
            groups[key].append(layer.nbytes)
        names = list(dict.fromkeys(name for name, *_ in groups))
        rows = [(name, str(len(sizes)), *rest, format_bytes(sum(sizes))) for (name, *rest), sizes in groups.items()]
        return sorted(rows, key=lambda row: names.index(row[0]))

    def _footnotes(self) -> list[str]:
        names_by_reason: dict[str, dict[str, None]] = defaultdict(dict)
        for path, layer in self.layers.items():
            if layer.reason:
                names_by_reason[layer.reason][path.rpartition(".")[2]] = None
        reasons = [f"On XLA ({', '.join(names)}): {reason}" for reason, names in names_by_reason.items()]
        return [*reasons, *self.notes]


def _traits(config: ModelConfig) -> list[str]:
    lines = []
    if config.num_experts:
        shared = ", and a shared one" if config.shared_expert_intermediate_size else ""
        lines.append(f"experts: {config.num_experts_per_tok} of {config.num_experts} for each token{shared}")
    if config.sliding_window:
        lines.append(f"window: {config.sliding_window} tokens in {len(config.windowed_layers)} of the layers")
    return lines


def step_weight_bytes(summary: Summary, batch_size: int) -> int:
    """The weights that a decode step reads, if each token is as likely to choose any expert."""
    config = summary.config
    chosen = 1 - (1 - config.num_experts_per_tok / config.num_experts) ** batch_size if config.num_experts else 1
    return round(sum(layer.nbytes * (chosen if ".experts." in path else 1) for path, layer in summary.layers.items()))


def format_bytes(count: float) -> str:
    """Three figures, in decimal units."""
    unit, size = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= 0.9995 * pair[1]), ("kB", 1e3))
    return f"{count / size:.3g} {unit}" if count < 999.5 * size else f"{count / size:.0f} {unit}"


def _dimensions(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))
