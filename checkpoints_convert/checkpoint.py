"""A checkpoint of any format, as the rest of qjax sees it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float32

from checkpoints_convert.files.ownership import owned
from checkpoints_convert.spec import ModelConfig, tensors
from pallas_kernels import InputQuantizer, QuantizedArray, each_expert


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """How a file stored a sparse weight, such as "marlin-24", and the pattern of its zeros, such as "2:4"."""

    format: str
    structure: str


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A parameter that is still in its file.

    Attributes:
        source: Its stored form, such as "Q4_K" or "bfloat16".
        read: Gives a host array. A pruned matrix has its zeros filled in. Threads may call it at the same time.
        nbytes: The size of what `read` gives, if headers tell.
        outline: Gives an array like that of `read`, but of zeros that take no memory, if the format can. Column
            orders are equal where the real ones are, since that decides what is fused.
    """

    source: str
    read: Callable[[], np.ndarray | QuantizedArray]
    sparsity: Sparsity | None = None
    nbytes: int | None = None
    outline: Callable[[], np.ndarray | QuantizedArray] | None = None

    def detached(self) -> "StoredTensor":
        """With a `read` that never gives a view of a file."""
        return dataclasses.replace(self, read=lambda: owned(self.read()))


@dataclasses.dataclass(frozen=True)
class KVScales:
    """The cache stores `k / k_scale` and `v / v_scale`. A layer with fewer heads, or none, has ones for the rest."""

    k: Float32[np.ndarray, "layers kv_heads"]
    v: Float32[np.ndarray, "layers kv_heads"]


@dataclasses.dataclass(frozen=True)
class GenerationDefaults:
    """The checkpoint's end tokens, and its sampling settings: None or empty where it has none.

    Attributes:
        rules: Its other settings that qjax follows, under the names and with the meanings that transformers gives them.
        unfollowed: Settings that would change the choice of tokens, and that qjax cannot follow, as `key=value`.
        unfollowed_in_sampling: The same, for those that change nothing in greedy decoding.
    """

    eos_token_ids: tuple[int, ...] = ()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    rules: dict[str, Any] = dataclasses.field(default_factory=dict)
    unfollowed: tuple[str, ...] = ()
    unfollowed_in_sampling: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model's config and parameters under unfused Hugging Face names. Names and shapes are already checked.

    Attributes:
        tensors: Each parameter by its full name, such as "model.layers.0.mlp.up_proj.weight", read on demand into
            memory of its own. A tied model has no "lm_head.weight". A layer's experts are stacked, as
            "mlp.experts.up_proj.weight".
        input_schemes: For each linear layer that rounds its input, by its path, how it does so. A stack has a stored
            scale for each expert.
        kv_scales: The cache scales that the checkpoint stores, if any.
        open_head: If it has a head for drafting tokens, checks that and gives it.
    """

    config: ModelConfig
    tensors: Mapping[str, StoredTensor] = dataclasses.field(repr=False)
    input_schemes: Mapping[str, InputQuantizer] = dataclasses.field(default_factory=dict, repr=False)
    kv_scales: KVScales | None = None
    generation: GenerationDefaults = dataclasses.field(default_factory=GenerationDefaults)
    open_head: Callable[[], "Checkpoint"] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        # Readers cut, stack and convert views of their files. Only what is still a view after that is copied.
        object.__setattr__(self, "tensors", {name: tensor.detached() for name, tensor in self.tensors.items()})

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        """Every parameter, read into a nested dict of host arrays with one level for each part of its name."""
        tree: dict[str, Any] = {}
        stacks = {each.path: each for each in tensors(self.config) if each.kind == "experts"}
        for name, tensor in self.tensors.items():
            path, _, leaf = name.rpartition(".")
            arrays = {path: tensor.read()}
            if stack := stacks.get(path):
                arrays = dict(zip(stack.unstacked, each_expert(arrays[path], stack.experts), strict=True))
            for path, array in arrays.items():
                functools.reduce(lambda node, key: node.setdefault(key, {}), path.split("."), tree)[leaf] = array
        return tree
