"""Phi-3, Phi-3.5 and Phi-4, which may rotate only part of a head."""

from checkpoints_convert.families.common import gguf, hf
from checkpoints_convert.families.common.family import Architecture, Family
from checkpoints_convert.families.common.hf_rope import read_rope
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import ModelConfig


def _read(settings: Settings) -> ModelConfig:
    # Phi-3's first releases had other names for longrope.
    renamed = dict.fromkeys(("su", "yarn"), "longrope")
    rope = read_rope(settings, hf.attention(settings).head_size, partial=True, renamed=renamed)
    return hf.with_window(settings, hf.llama(settings, rope), lambda layer: True)


def _read_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    return gguf.with_window(settings, gguf.llama(settings, pool, partial_rope=True), lambda layer: True)


_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
FAMILIES = (Family("phi3", "Phi3ForCausalLM", _read, {**_DEFAULTS, "partial_rotary_factor": 1}, fuses=True),)
# Its gate is in the tensor named "up".
ARCHITECTURES = (Architecture("phi3", _read_gguf, names={"gate_up": "ffn_up"}),)
