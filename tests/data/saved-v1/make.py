"""The record of how `model` and `expected.npz` were made. Never remake them: they stand for users' old folders.

The logits come from the float64 NumPy model below, not from qjax.
"""

# ruff: noqa: I001 (these are the modules of the release that wrote it)
import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from checkpoints_convert.checkpoint import Checkpoint, GenerationDefaults, KVScales, Sparsity, StoredTensor
from checkpoints_convert.model_config import ModelConfig
from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.bit_planes import pack_planes
from pallas_kernels.grid import Grid
from pallas_kernels.quantized_array import Encoding
from pallas_kernels.quantizers import InputQuantizer
from qjax.loading import from_checkpoint

HERE = Path(__file__).parent
VOCAB, WIDTH, INNER, HEAD = 32, 64, 96, 32
E4M3, FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
FREQUENCIES = 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD)
TOKEN_IDS = np.array([1, 7, 30, 12, 7, 19])
KV = KVScales(np.float32([[0.02], [0.035]]), np.float32([[0.011], [0.05]]))
FP8_INPUTS = InputQuantizer(Scheme(8, "float", "tensor"), np.float32(0.013))
INPUTS = {f"model.layers.0.self_attn.{name}_proj": FP8_INPUTS for name in "qkv"}
INPUTS["model.layers.1.self_attn.o_proj"] = InputQuantizer(
    Scheme(8, "int", "tensor", symmetric=False), np.float32(0.03), np.int32(-9)
)
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def make_weights(rng):
    """Each tensor as qjax holds it, and as a float64 array."""

    def packed(shape, scheme, encoding, scale, zero_point=None, offset=(), act_order=False, divides=False):
        """Each grid is given as (block, dtype, low, high)."""

        def grid(block, dtype, low, high):
            return Grid(rng.uniform(low, high, -(-np.array(shape) // block)).astype(dtype), block)

        def spread(each):
            return np.kron(each.values.astype(np.float64), np.ones(each.block))[: shape[0], : shape[1]]

        if encoding.fp8:
            values = rng.normal(0, 40, shape).clip(-200, 200).astype(FNUZ if encoding.fnuz else E4M3)
            codes = values.view(np.uint8)
        else:
            codes = rng.integers(2**scheme.bits, size=shape, dtype=np.uint8)
            values = np.array(encoding.table)[codes] if encoding.table else codes.astype(int) - encoding.bias
        scale, offset = tuple(grid(*each) for each in scale), tuple(grid(*each) for each in offset)
        zero_point = zero_point and grid(*zero_point)
        dense = values.astype(np.float64) - (spread(zero_point) if zero_point else 0)
        dense *= np.prod([spread(each) ** (-1 if divides and i == 0 else 1) for i, each in enumerate(scale)], axis=0)
        dense += np.prod([spread(each) for each in offset], axis=0) if offset else 0
        order = rng.permutation(shape[1]).astype(np.int32) if act_order else None
        if act_order:
            dense[:, order] = dense.copy()
        planes = pack_planes(codes, scheme.bits)
        return QuantizedArray(shape, scheme, encoding, planes, scale, zero_point, offset, order, divides), dense

    def plain(shape, dtype, mean=0.0):
        values = rng.normal(mean, 0.12, shape).astype(dtype)
        return values, values.astype(np.float64)

    def groups(bits, size, symmetric=True):
        return Scheme(bits, "int", "group", size, symmetric=symmetric)

    def fp8(shape):
        return packed(shape, Scheme(8, "float", "tensor"), Encoding(fp8=True), [(shape, "f4", 2e-3, 4e-3)])

    def nested_with_offset():
        scale = [((1, 64), "f2", 2e-4, 4e-4), ((1, 32), "u1", 20, 64)]
        offset = [((1, 64), "f2", -6e-3, -4e-3), ((1, 32), "u1", 20, 64)]
        return packed((INNER, WIDTH), groups(5, 32, False), Encoding(), scale, offset=offset)

    def nested():
        scale = [((1, 64), "f2", 5e-5, 1e-4), ((1, 16), "i1", -128, 128)]
        return packed((INNER, WIDTH), groups(6, 16), Encoding(bias=32), scale)

    square, narrow, down = (WIDTH, WIDTH), (HEAD, WIDTH), (WIDTH, INNER)
    layers = {
        "0.self_attn.q_proj": fp8(square),
        "0.self_attn.k_proj": fp8(narrow),
        "0.self_attn.v_proj": fp8(narrow),
        "0.self_attn.o_proj": packed(
            square,
            groups(4, 32, False),
            Encoding(bias=8),
            [((1, 32), ml_dtypes.bfloat16, 0.01, 0.03)],
            zero_point=((1, 32), "i1", -3, 3),
            act_order=True,
        ),
        "0.mlp.gate_proj": nested_with_offset(),
        "0.mlp.up_proj": nested_with_offset(),
        "0.mlp.down_proj": packed(down, groups(4, 32), Encoding(table=IQ4), [((1, 32), "f2", 1e-3, 2e-3)]),
        "1.self_attn.q_proj": packed(
            square,
            Scheme(4, "float", "group", 16),
            Encoding(table=FP4),
            [(square, "f4", 2000, 3000), ((1, 16), E4M3, 50, 200)],
            divides=True,
        ),
        "1.self_attn.k_proj": packed(
            narrow,
            Scheme(8, "float", "block", block_size=(24, 48)),
            Encoding(fp8=True, fnuz=True),
            [((24, 48), "f4", 2e-3, 4e-3)],
        ),
        "1.self_attn.v_proj": plain(narrow, ml_dtypes.bfloat16),
        "1.self_attn.o_proj": packed(square, Scheme(), Encoding(bias=128), [((1, WIDTH), "f4", 1e-3, 2e-3)]),
        "1.mlp.gate_proj": nested(),
        "1.mlp.up_proj": nested(),
        "1.mlp.down_proj": packed(down, groups(3, 64), Encoding(bias=4), [((1, 64), "f2", 0.02, 0.05)]),
    }
    for index, name in itertools.product(range(2), ("input_layernorm", "post_attention_layernorm")):
        layers[f"{index}.{name}"] = plain(WIDTH, np.float32, mean=1)
    return {f"model.layers.{path}.weight": pair for path, pair in layers.items()} | {
        "model.layers.1.self_attn.v_proj.bias": plain(HEAD, np.float32),
        "model.norm.weight": plain(WIDTH, np.float32, mean=1),
        "model.embed_tokens.weight": packed(narrow, groups(8, 32), Encoding(bias=128), [((1, 32), "f2", 0.01, 0.02)]),
        "lm_head.weight": plain((VOCAB, WIDTH), np.float16),
    }


def forward(weights, nudge=1.0):
    """`nudge` multiplies each value before it is rounded."""

    def as_fp8(x, scale):
        return (x * nudge / scale).clip(-448, 448).astype(E4M3).astype(np.float64) * scale

    def linear(x, path):
        if (inputs := INPUTS.get(path)) and inputs.scheme.type == "float":
            x = as_fp8(x, inputs.scale)
        elif inputs:
            codes = (np.round(x * nudge / inputs.scale) + inputs.zero_point).clip(-128, 127)
            x = (codes - inputs.zero_point) * inputs.scale
        return x @ weights[f"{path}.weight"].T + weights.get(f"{path}.bias", 0)

    def norm(x, path):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{path}.weight"]

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        turned = (first + 1j * second) * np.exp(1j * np.outer(np.arange(len(x)), FREQUENCIES))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["model.embed_tokens.weight"][TOKEN_IDS]
    for index in range(2):
        at = f"model.layers.{index}."
        q, k, v = (linear(norm(x, at + "input_layernorm"), f"{at}self_attn.{name}_proj") for name in "qkv")
        k, v = as_fp8(rotate(k), KV.k[index]), as_fp8(v, KV.v[index])
        shares = [np.tril(np.exp(rotate(head) @ k.T / np.sqrt(HEAD))) for head in np.split(q, 2, axis=1)]
        x = x + linear(np.hstack([each @ v / each.sum(1, keepdims=True) for each in shares]), at + "self_attn.o_proj")
        gate, up = (linear(norm(x, at + "post_attention_layernorm"), f"{at}mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, at + "mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


def main():
    # Take a seed for which no value lies near a tie, so that every machine rounds alike.
    for seed in itertools.count():
        pairs = make_weights(np.random.default_rng(seed))
        dense = {name: values for name, (_, values) in pairs.items()}
        if np.array_equal(forward(dense, 1 - 5e-5), forward(dense, 1 + 5e-5)):
            break
    config = ModelConfig(
        model_type="llama",
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=HEAD,
        max_position_embeddings=100,
        rope_frequencies=tuple(FREQUENCIES.tolist()),
    )
    tensors = {name: StoredTensor("random", lambda value=value: value) for name, (value, _) in pairs.items()}
    name = "model.layers.1.self_attn.o_proj.weight"
    tensors[name] = StoredTensor("random", tensors[name].read, Sparsity("dense", "unstructured"))
    vocabulary = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz.,?"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "<s>{% for message in messages %} {{ message.content }} ?{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    defaults = GenerationDefaults(eos_token_ids=(2, 29), temperature=0.7, top_k=5)
    checkpoint = Checkpoint(config, tensors, input_schemes=INPUTS, kv_scales=KV, generation=defaults)
    from_checkpoint(checkpoint, tokenizer, dtype="float32").save(HERE / "model")
    np.savez(HERE / "expected.npz", token_ids=TOKEN_IDS, logits=forward(dense))


if __name__ == "__main__":
    main()
