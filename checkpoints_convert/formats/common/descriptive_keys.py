"""Keys of quantization configs that cannot change the arithmetic, from each producer's releases, old and new.

They tell how the codes were chosen, which kernel some engine should run, or which modules were left as floats, which
the tensors show anyway. A key that is neither here nor read by its format is refused.
"""


def _keys(text: str) -> set[str]:
    return set(text.split())


COMMON = _keys("quant_method modules_to_not_convert ignored_layers")

_AUTO_GPTQ = _keys("damp_percent static_groups true_sequential model_name_or_path model_file_base_name")
# It keeps `meta` for what does not bear on inference. The rest were once at the top, or may be in a module's rule.
_GPTQMODEL = _keys("""
    meta lm_head damp_auto_increment act_group_aware hyb_act pack_impl mse hessian gptaq gptaq_alpha foem fallback
    failsafe smooth smoother use_v2 v2 v2_alpha
""")
_TRANSFORMERS = _keys("""
    backend batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama do_fuse exllama_config
    fuse_max_seq_len max_input_length model_seqlen module_name_preceding_first_block modules_in_block_to_quantize
    modules_to_fuse pad_token_id tokenizer use_cuda_fp16 use_exllama
""")
_AUTO_ROUND = _keys("""
    amp autoround_version batch_size block_name_to_quantize dataset enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr model_free n_samples nsamples
    provider quant_block_list regex_config scale_dtype seqlen static_attention_granularity static_kv_granularity
    supported_types to_quant_block_names train_bs use_quant_input vllm_backend
""")

INTEGERS = COMMON | _AUTO_GPTQ | _GPTQMODEL | _TRANSFORMERS | _AUTO_ROUND
FP8 = COMMON | _GPTQMODEL | _AUTO_ROUND | {"modules_to_convert", "is_checkpoint_fp8_serialized"}
QUARK_EXPORT = _keys("kv_cache_group min_kv_scale pack_method weight_format weight_merge_groups")
MODELOPT = COMMON | _keys("producer exclude_modules ignore")

COMPRESSED_TENSORS = _keys("""
    quant_method quantization_status global_compression_ratio version provider run_compressed dequantize
    use_optimized_inference
""")
OBSERVERS = _keys("observer observer_kwargs")
PRUNING = _keys("global_sparsity registry_requires_subclass")
