"""Llama and Qwen over dequantized float32 weights, in plain `jax.numpy`, to be differentiated as it stands."""

import jax
import jax.numpy as jnp

from pallas_kernels import QuantizedArray


def dequantized(checkpoint):
    def widen(tensor):
        return tensor.dequantize() if isinstance(tensor, QuantizedArray) else jnp.asarray(tensor, jnp.float32)

    return jax.jit(lambda tensors: {name: widen(each) for name, each in tensors.items()})(
        {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
    )


def hidden_states(config, weights, token_ids):
    def linear(path, x):
        return jnp.matmul(x, weights[f"{path}.weight"].T, precision="highest") + weights.get(f"{path}.bias", 0)

    def norm(path, x):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config.layers[0].norms.eps) * weights[f"{path}.weight"]

    angles = jnp.arange(token_ids.shape[1])[:, None, None] * jnp.array(config.layers[0].mixer.rope.frequencies)

    def rotate(x):
        first, second = jnp.split(x, 2, -1)
        turned = (first + 1j * second) * jnp.exp(1j * angles)
        return jnp.concatenate([turned.real, turned.imag], -1)

    x, states = weights["model.embed_tokens.weight"][token_ids], []
    for index in range(config.num_hidden_layers):
        states.append(x)
        at = f"model.layers.{index}"
        h = norm(f"{at}.input_layernorm", x)
        q, k, v = (linear(f"{at}.self_attn.{n}_proj", h).reshape(*x.shape[:2], -1, config.head_dim) for n in "qkv")
        if config.layers[index].mixer.qk_norm:
            q, k = norm(f"{at}.self_attn.q_norm", q), norm(f"{at}.self_attn.k_norm", k)
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True, implementation="xla")
        x += linear(f"{at}.self_attn.o_proj", mixed.reshape(*x.shape[:2], -1))
        h = norm(f"{at}.post_attention_layernorm", x)
        x += linear(
            f"{at}.mlp.down_proj", jax.nn.silu(linear(f"{at}.mlp.gate_proj", h)) * linear(f"{at}.mlp.up_proj", h)
        )
    return [*states, norm("model.norm", x)]


def logits(config, weights, token_ids):
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    return jnp.matmul(hidden_states(config, weights, token_ids)[-1], head.T, precision="highest")
