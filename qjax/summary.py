"""What a loaded model is made of, and where each part runs."""

import dataclasses
import functools
import html
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from jaxtyping import Float32, Shaped

from checkpoints_convert import ModelConfig, Sparsity, StoredTensor, spec
from pallas_kernels import AnyArray, InputQuantizer, QuantizedArray, Scheme, each_expert, product
from qjax.model import Decoder
from qjax.model.origins import Origin
from qjax.weights.adapters import adapters_of
from qjax.weights.export import input_schemes, kv_scales, unfused_tensors, without_codes
from qjax.weights.options import FP8_CACHES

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
    _numbers: Callable[[], tuple[AnyArray | None, AnyArray | None]] = dataclasses.field(repr=False)

    @classmethod
    def _of(cls, scheme: Scheme, numbers: Callable[[], tuple[AnyArray | None, AnyArray | None]]) -> "Quantization":
        return cls(**vars(scheme), dtype=scheme.dtype, _numbers=numbers)

    @property
    def scale(self) -> Float32[np.ndarray, "..."] | None:
        """`[row blocks, column blocks]`, or a scalar for the strategy "tensor". None if it is dynamic."""
        return self._shaped(self._numbers()[0])

    @property
    def zero_point(self) -> Shaped[np.ndarray, "..."] | None:
        """Shaped like `scale`. None if none is stored."""
        return self._shaped(self._numbers()[1])

    def __getstate__(self) -> dict[str, object]:
        """Pickled, it holds the numbers themselves."""
        return vars(self) | {"_numbers": functools.partial(tuple, (self.scale, self.zero_point))}

    def _shaped(self, values: AnyArray | None) -> np.ndarray | None:
        if values is None:
            return None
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
        kernel: "pallas" for Hopper's kernels, "mma" or "xla".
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


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Summary:
    """Prints as a table, in HTML in a notebook.

    Attributes:
        weight_bytes: All parameters, as the device holds them.
        attention: The backend for "prefill", for "later chunks", which follow cached tokens, and for "decode".
        k_scales: Ones in a layer that has no keys, as in `v_scales`.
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
        if cache.startswith("fp8"):
            scales = np.stack([self.k_scales, self.v_scales])[:, list(config.attention)]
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


def summarize(model: Decoder) -> Summary:
    """It keeps nothing on a device. A layer's scales are put in the checkpoint's order when they are asked for."""
    config, mixers, adapters = model.config, model.attention.values(), adapters_of(model)
    hollow, cache_dtype = without_codes(model), next((mixer.kv_format.dtype for mixer in mixers), model.dtype)
    scales, choices = kv_scales(hollow), [mixer.choice(model.dtype) for mixer in mixers]
    chunks, single = (
        "/".join(sorted({getattr(each, way) for each in choices})) or "none" for way in ("chunks", "single")
    )
    notes = list(dict.fromkeys(note for block in model.layers for note in block.mixer.notes(model.dtype)))
    if config.short_rope_context is not None and config.max_position_embeddings > config.short_rope_context:
        notes.append(
            f"RoPE uses its long factors. With max_model_len={config.short_rope_context} it would use the short ones."
        )
    if adapters:
        notes.append(f"A LoRA adapter changes {len(adapters)} of these layers.")
    return Summary(
        config=config,
        dtype=model.dtype,
        weight_bytes=_nbytes(model) - _nbytes(adapters),
        kv_cache_dtype=next((name for name, fp8 in FP8_CACHES.items() if fp8 == cache_dtype), cache_dtype.name),
        k_scales=scales.k,
        v_scales=scales.v,
        attention={"prefill": chunks, "later chunks": chunks, "decode": single},
        layers=dict(_layers(hollow)),
        notes=tuple(notes),
    )


def _nbytes(tree: object) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _layers(model: Decoder) -> Iterator[tuple[str, LayerSummary]]:
    tensors, inputs = unfused_tensors(model), input_schemes(model)
    for origin in (each for each in model.origins if each.tensor.multiplies):
        stored = tensors[model.config.weight_name(origin.tensor)]
        for index, path in enumerate(origin.tensor.unstacked):
            yield path, _layer(origin, stored, inputs.get(origin.tensor.path), index, model.target.kernel_name)


def _layer(
    origin: Origin, tensor: StoredTensor, inputs: InputQuantizer | None, index: int, kernel: str
) -> LayerSummary:
    """Expert `index` of a stack. Any other layer is a stack of one."""
    (height, width), count = origin.tensor.shape, origin.tensor.experts

    def of_weights() -> tuple[AnyArray, AnyArray | None]:
        w = each_expert(tensor.read(), count)[index] if count > 1 else tensor.read()
        assert isinstance(w, QuantizedArray)
        rows, columns = (min(factor.block[axis] for factor in w.scale) for axis in (0, 1))
        zero_points = w.zero_point.values if w.zero_point else None
        return product(w.scale, w.shape, (rows, columns), w.scale_divides), zero_points

    def of_inputs(inputs: InputQuantizer) -> tuple[AnyArray | None, AnyArray | None]:
        return jax.tree.map(lambda numbers: np.reshape(numbers, (-1, 1, 1))[index], (inputs.scale, inputs.zero_point))

    return LayerSummary(
        source=origin.source,
        kernel="xla" if origin.no_kernel else kernel,
        reason=origin.no_kernel,
        weights=Quantization._of(origin.scheme, functools.cache(of_weights)) if origin.scheme else None,
        inputs=Quantization._of(inputs.scheme, functools.partial(of_inputs, inputs)) if inputs else None,
        shape=(height // count, width),
        nbytes=origin.nbytes // count,
        sparsity=origin.sparsity,
    )


def _traits(config: ModelConfig) -> list[str]:
    lines = []
    for mlp in dict.fromkeys(layer.mlp for layer in config.layers):
        if isinstance(mlp, spec.Experts):
            shared = ", and a shared one" if mlp.shared else ""
            lines.append(f"experts: {mlp.per_token} of {mlp.count} for each token{shared}")
    for mixer, count in Counter(layer.mixer for layer in config.layers).items():
        if isinstance(mixer, spec.Delta):
            heads = f"{mixer.value_heads} heads ({mixer.key_heads} key) of {mixer.key_size}x{mixer.value_size}"
            lines.append(f"delta net: {heads}, in place of attention in {count} of the layers")
    for mixer in dict.fromkeys(config.attention.values()):
        if isinstance(mixer, spec.Latent):
            lines.append(f"latent attention: {mixer.latent} of each cached row are the value too")
    if borrowers := sum(mixer.lender is not None for mixer in config.attention.values()):
        lines.append(f"keys and values: {borrowers} of the layers see those of an earlier one")
    windows = Counter(mixer.window for mixer in config.attention.values())
    return lines + [f"window: {size} tokens in {count} of the layers" for size, count in windows.items() if size]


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
