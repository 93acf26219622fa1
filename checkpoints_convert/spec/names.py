"""What files call each tensor."""

# Each role's usual Hugging Face path. Those from "mixer_norm" on lie under a layer.
USUAL_NAMES = {
    "layers": "model.layers",
    "embed_tokens": "model.embed_tokens",
    "embed_positions": "model.embed_positions",
    "project_in": "model.project_in",
    "project_out": "model.project_out",
    "final_norm": "model.norm",
    "lm_head": "lm_head",
    "layer_embeddings": "model.embed_tokens_per_layer",
    "layer_projection": "model.per_layer_model_projection",
    "layer_projection_norm": "model.per_layer_projection_norm",
    "mixer_norm": "input_layernorm",
    "mixer_out_norm": "post_attention_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
    **{role: f"self_attn.{role}_proj" for role in "qkvo"},
    **{role: f"self_attn.{role}" for role in ("q_norm", "k_norm", "sinks")},
    "latent.q_down": "self_attn.q_a_proj",
    "latent.q_norm": "self_attn.q_a_layernorm",
    "latent.kv_down": "self_attn.kv_a_proj_with_mqa",
    "latent.kv_norm": "self_attn.kv_a_layernorm",
    **{f"latent.{role}_up": f"self_attn.{role}_b_proj" for role in ("q", "kv", "k", "v")},
    **{f"delta.{role}": f"linear_attn.in_proj_{role}" for role in ("qkv", "z", "b", "a")},
    "delta.conv": "linear_attn.conv1d",
    "delta.log_rate": "linear_attn.A_log",
    "delta.step_bias": "linear_attn.dt_bias",
    "delta.norm": "linear_attn.norm",
    "delta.out": "linear_attn.out_proj",
    **{
        prefix + role: f"{parent}.{role}_proj"
        for prefix, parent in (("", "mlp"), ("experts.", "mlp.experts"), ("shared.", "mlp.shared_expert"))
        for role in ("gate", "up", "down")
    },
    "router": "mlp.gate",
    "shared_gate": "mlp.shared_expert_gate",
    "choice_bias": "mlp.gate.e_score_correction_bias",
    "router_norm": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_out_norm": "post_feedforward_layernorm_2",
    "shared_out_norm": "post_feedforward_layernorm_1",
    "input.gate": "per_layer_input_gate",
    "input.out": "per_layer_projection",
    "input.out_norm": "post_per_layer_input_norm",
    "layer_scale": "layer_scalar",
}
