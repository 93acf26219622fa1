"""gpt-oss."""

from checkpoints_convert.families.common import gguf, hf, hf_rope
from checkpoints_convert.families.common.family import Architecture, Family, changed
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import Clipping, ModelConfig

_CLIPPING = Clipping(limit=7.0, slope=1.702)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_NAMES = {"router": "mlp.router"}


def _slides(layer: int) -> bool:
    return layer % 2 == 0


def _read(settings: Settings) -> ModelConfig:
    """Its activation is its own, whatever `hidden_act` says."""
    settings = hf_rope.with_default(settings, _YARN)
    clipping = Clipping(settings.positive("swiglu_limit"), settings.positive("swiglu_alpha"))
    experts = hf.experts(settings, "intermediate_size", normalizes=True, clipping=clipping, bias=True)
    config = changed(hf.llama(settings), mixer={**hf.biases(settings), "sinks": True}, mlp=experts)
    return hf.with_window(settings, config, _slides).named(_NAMES)


def _read_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    settings = settings.over({"rope.scaling.yarn_truncate": False, gguf.WINDOW: 128})
    size = settings.count("expert_feed_forward_length")
    experts = gguf.experts(settings, size, normalizes=True, clipping=_CLIPPING, bias=True)
    config = changed(gguf.llama(settings, pool), mixer={"qkv_bias": True, "out_bias": True, "sinks": True}, mlp=experts)
    return gguf.with_window(settings, config, _slides).named(_NAMES)


_DEFAULTS = {
    **{"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131072},
    **{"num_experts": 128, "num_local_experts": None, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5},
    **{"attention_bias": True, "rope_theta": 150000.0},
    **{"swiglu_limit": _CLIPPING.limit, "swiglu_alpha": _CLIPPING.slope},
}
FAMILIES = (Family("gpt_oss", "GptOssForCausalLM", _read, _DEFAULTS, interleaves=True),)
_KEYS = (*gguf.EXPERT_KEYS, "expert_feed_forward_length")
ARCHITECTURES = (Architecture("gpt-oss", _read_gguf, _KEYS, {"mlp_norm": "post_attention_norm"}),)
