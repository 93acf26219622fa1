"""A checkpoint of any format, as the rest of qjax sees it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float32

from checkpoints_convert.files.ownership import owned
from checkpoints_convert.spec import ModelConfig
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
        outline: Gives an array like that of `read`, but of zeros that take no memory, if the format can.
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
    """The cache stores `k / k_scale` and `v / v_scale`."""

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
class ModulePaths:
    """Where a family keeps each module. Those from `attention_norm` on are relative to a layer."""

    layers: str = "model.layers"
    embed_tokens: str = "model.embed_tokens"
    embed_positions: str = "model.embed_positions"
    project_in: str = "model.project_in"
    project_out: str = "model.project_out"
    final_norm: str = "model.norm"
    lm_head: str = "lm_head"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    q_norm: str = "self_attn.q_norm"
    k_norm: str = "self_attn.k_norm"
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    attention_out_norm: str = "post_attention_layernorm"
    mlp_out_norm: str = "post_feedforward_layernorm"
    router: str = "mlp.gate"
    # Each of these is a stack, which holds the rows of all experts. See `expert_path`.
    experts_in: tuple[str, ...] = ("mlp.experts.gate_proj", "mlp.experts.up_proj")
    experts_out: str = "mlp.experts.down_proj"
    shared_in: tuple[str, ...] = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj")
    shared_out: str = "mlp.shared_expert.down_proj"
    shared_gate: str = "mlp.shared_expert_gate"

    def is_stack(self, path: str) -> bool:
        return path.endswith((*self.experts_in, self.experts_out))


def expert_path(stack_path: str, index: int) -> str:
    """Hugging Face's name for one expert of a stack, such as "model.layers.0.mlp.experts.3.up_proj"."""
    experts, _, projection = stack_path.rpartition(".")
    return f"{experts}.{index}.{projection}"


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
    """

    config: ModelConfig
    tensors: Mapping[str, StoredTensor] = dataclasses.field(repr=False)
    paths: ModulePaths = dataclasses.field(default=ModulePaths(), repr=False)
    input_schemes: Mapping[str, InputQuantizer] = dataclasses.field(default_factory=dict, repr=False)
    kv_scales: KVScales | None = None
    generation: GenerationDefaults = dataclasses.field(default_factory=GenerationDefaults)

    def __post_init__(self) -> None:
        # Readers cut, stack and convert views of their files. Only what is still a view after that is copied.
        object.__setattr__(self, "tensors", {name: tensor.detached() for name, tensor in self.tensors.items()})

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        """Every parameter, read into a nested dict of host arrays with one level for each part of its name."""
        tree: dict[str, Any] = {}
        for name, tensor in self.tensors.items():
            path, _, leaf = name.rpartition(".")
            arrays = {path: tensor.read()}
            if self.paths.is_stack(path):
                experts = each_expert(arrays[path], self.config.num_experts)
                arrays = {expert_path(path, index): expert for index, expert in enumerate(experts)}
            for path, array in arrays.items():
                functools.reduce(lambda node, key: node.setdefault(key, {}), path.split("."), tree)[leaf] = array
        return tree
