"""Tiny models that a test may edit, then write in either file layout."""

import dataclasses
import json
import re
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from checkpoints_convert import CheckpointError, load_checkpoint


@dataclasses.dataclass
class Draft:
    folder: Path
    config: dict
    tensors: dict

    def load(self):
        return load_checkpoint(self.write())

    def read(self, name):
        tensor = self.load().tensors[name]
        array = tensor.read()
        assert array.nbytes == tensor.nbytes
        return array

    def assert_refused(self, error, message):
        """Opening raises exactly this class, with a short message that matches."""
        with pytest.raises(CheckpointError) as caught:
            self.load()
        assert caught.type is error, caught.value
        assert re.search(message, str(caught.value)), caught.value
        assert "\n" not in str(caught.value)


class SafetensorsDraft(Draft):
    file_name = "model.safetensors"

    def write(self):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        save_file({name: np.array(t, order="C") for name, t in self.tensors.items()}, self.folder / self.file_name)
        return self.folder


class GGUFDraft(Draft):
    """A tensor is an array, or the bytes of each row with their block type."""

    def write(self, name="model.gguf", **options):
        writer = gguf.GGUFWriter(self.folder / name, self.config["general.architecture"], **options)
        for key, value in self.config.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for tensor_name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(tensor_name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return self.folder / name


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that even tiny matrices are converted in several pieces."""
    monkeypatch.setattr("checkpoints_convert.formats.common.row_chunks.CHUNK_BYTES", 2000)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def llama(tmp_path, rng):
    """Two layers in bfloat16. The MLP's width is a multiple of neither a word nor a group."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 40,
        "hidden_size": 64,
        "intermediate_size": 90,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "eos_token_id": 2,
    }
    layer = {
        "input_layernorm": (64,),
        "post_attention_layernorm": (64,),
        "self_attn.q_proj": (64, 64),
        "self_attn.k_proj": (32, 64),
        "self_attn.v_proj": (32, 64),
        "self_attn.o_proj": (64, 64),
        "mlp.gate_proj": (90, 64),
        "mlp.up_proj": (90, 64),
        "mlp.down_proj": (64, 90),
    }
    shapes = {"model.embed_tokens": (40, 64), "model.norm": (64,), "lm_head": (40, 64)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    tensors = {f"{name}.weight": rng.normal(size=shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    return SafetensorsDraft(tmp_path, config, tensors)


@pytest.fixture
def llama_gguf(tmp_path, rng):
    """One layer in float32, with a tied head and a SentencePiece vocabulary."""
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 128,
        "llama.embedding_length": 256,
        "llama.feed_forward_length": 512,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [
            "<unk>",
            "<s>",
            "</s>",
            "▁",
            "a",
            "b",
            "▁a",
            "ab",
            "<|im_end|>",
            "<think>",
            "[PAD10]",
        ],
        "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -5.0, -5.0, -5.0, -2.0, -1.0, 0.0, 0.0, 0.0],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 1, 1, 1, 4, 5],
    }
    shapes = {
        "token_embd": (11, 256),
        "output_norm": (256,),
        "blk.0.attn_norm": (256,),
        "blk.0.attn_q": (256, 256),
        "blk.0.attn_k": (128, 256),
        "blk.0.attn_v": (128, 256),
        "blk.0.attn_output": (256, 256),
        "blk.0.ffn_norm": (256,),
        "blk.0.ffn_gate": (512, 256),
        "blk.0.ffn_up": (512, 256),
        "blk.0.ffn_down": (256, 512),
    }
    tensors = {f"{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return GGUFDraft(tmp_path, metadata, tensors)
