"""Mistral and Mixtral. Their GGUF files are read as Llama's."""

from checkpoints_convert.families.common import hf
from checkpoints_convert.families.common.family import Family, changed
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.spec import ModelConfig

MIXTRAL_NAMES = {
    "router": "block_sparse_moe.gate",
    "experts.gate": "block_sparse_moe.experts.w1",
    "experts.up": "block_sparse_moe.experts.w3",
    "experts.down": "block_sparse_moe.experts.w2",
}


def _mistral(settings: Settings) -> ModelConfig:
    return hf.with_window(settings, hf.llama(settings), lambda layer: True)


def _mixtral(settings: Settings) -> ModelConfig:
    experts = hf.experts(settings, "intermediate_size", normalizes=True)
    return changed(_mistral(settings), mlp=experts).named(MIXTRAL_NAMES)


_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
MISTRAL = Family("mistral", "MistralForCausalLM", _mistral, {**_DEFAULTS, "sliding_window": 4096})
FAMILIES = (
    MISTRAL,
    # transformers saves a Mistral that has `layer_types` under this name.
    MISTRAL._replace(model_type="ministral", torch_class="MinistralForCausalLM"),
    Family(
        "mixtral",
        "MixtralForCausalLM",
        _mixtral,
        {**_DEFAULTS, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
        | {"num_experts": 8, "num_local_experts": None, "num_experts_per_tok": 2},
        spellings=((".block_sparse_moe.", ".mlp."), (".w1", ".gate_proj"), (".w3", ".up_proj"), (".w2", ".down_proj")),
    ),
)
ARCHITECTURES = ()
