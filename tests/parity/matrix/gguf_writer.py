"""An F16 GGUF of a Llama with a byte-level BPE vocabulary, as input for llama-quantize. It uses nothing of qjax."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import safetensors.numpy


def write_llama_gguf(repository, path, *, pre_tokenizer):
    def file(name):
        return Path(huggingface_hub.hf_hub_download(repository, name, local_files_only=True))

    config, tokenizer, tokenizer_config = (
        json.loads(file(f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(path, "llama")
    add_config(writer, config)
    add_vocabulary(writer, tokenizer, pre_tokenizer)
    writer.add_chat_template(tokenizer_config["chat_template"])
    add_tensors(writer, config, safetensors.numpy.load_file(file("model.safetensors")))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_config(writer, config):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_vocabulary(writer, tokenizer, pre_tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)


def add_tensors(writer, config, tensors):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, values in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # GGUF keeps the two rows of a rotary pair together, where transformers has them half a head apart.
            rows = np.arange(len(values)).reshape(-1, 2, half).transpose(0, 2, 1)
            values = values[rows.ravel()]
        dtype = np.float16 if values.ndim == 2 else np.float32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.astype(dtype))
