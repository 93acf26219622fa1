"""The names that each family gives its modules."""

from checkpoints_convert.checkpoint import ModulePaths
from checkpoints_convert.spec import ModelConfig

OPT_PATHS = ModulePaths(
    layers="model.decoder.layers",
    embed_tokens="model.decoder.embed_tokens",
    embed_positions="model.decoder.embed_positions",
    project_in="model.decoder.project_in",
    project_out="model.decoder.project_out",
    final_norm="model.decoder.final_layer_norm",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp_in=("fc1",),
    mlp_out="fc2",
)
# From Gemma 2 on, the name that Llama gives the MLP's norm belongs to the norm of attention's output.
GEMMA_PATHS = ModulePaths(mlp_norm="pre_feedforward_layernorm")
MIXTRAL_PATHS = ModulePaths(
    router="block_sparse_moe.gate",
    experts_in=("block_sparse_moe.experts.w1", "block_sparse_moe.experts.w3"),
    experts_out="block_sparse_moe.experts.w2",
)


def family_paths(config: ModelConfig) -> ModulePaths:
    if config.model_type == "opt":
        return OPT_PATHS
    if config.num_experts and config.model_type in ("mixtral", "llama"):  # to GGUF, Mixtral is a Llama
        return MIXTRAL_PATHS
    return GEMMA_PATHS if config.output_norms else ModulePaths()
