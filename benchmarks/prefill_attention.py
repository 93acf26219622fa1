"""The kernel for chunks of new tokens, with Llama-3-8B's heads, over shuffled pages.

A whole prompt is set against cuDNN's causal attention on bfloat16 keys that need no gathering. A chunk after a prefix
is set against the cuDNN backend, which gathers the pages. Each launch runs a chain of layers, each with its own cache
and fed by the one before. Only the scores that a query sees count as work.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from timing import print_machine, seconds_each

from pallas_kernels import PAGE_SIZE, KVPages, init_kv_pages, paged_attention

HEADS, KV_HEADS, SIZE, LAYERS = 32, 8, 128, 4


def measure(cached: int, new: int, dtype: DTypeLike) -> float:
    """Prints the figures, and gives the speed as a multiple of cuDNN's."""
    key, count = jax.random.key(0, impl="rbg"), (cached + new) // PAGE_SIZE

    @jax.jit
    def random_pages(key: jax.Array) -> KVPages:
        pages = init_kv_pages(count, KV_HEADS, SIZE, dtype)
        rows = jax.random.normal(key, pages.rows.shape, jnp.bfloat16).astype(dtype)
        return dataclasses.replace(pages, rows=rows.view(pages.rows.dtype))

    @functools.partial(jax.jit, static_argnames="backend")
    def chain(q: jax.Array, caches: list[KVPages], table: jax.Array, lengths: jax.Array, backend: str) -> jax.Array:
        for pages in caches:
            q = paged_attention(q, pages, table, lengths, backend=backend)
        return q

    @jax.jit
    def dense_chain(q: jax.Array, layers: list[list[jax.Array]]) -> jax.Array:
        for k, v in layers:
            q = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        return q

    keys = jax.random.split(key, LAYERS)
    q = jax.random.normal(key, (1, new, HEADS, SIZE), jnp.bfloat16)
    paged = [random_pages(each) for each in keys], jax.random.permutation(key, count)[None], jnp.full(1, cached + new)
    ours = seconds_each(lambda: chain(q, *paged, "pallas"), 5) / LAYERS
    if cached:
        peer = seconds_each(lambda: chain(q, *paged, "cudnn"), 5) / LAYERS
    else:
        layers = [list(jax.random.normal(each, (2, 1, new, KV_HEADS, SIZE), jnp.bfloat16)) for each in keys]
        peer = seconds_each(lambda: dense_chain(q, layers), 5) / LAYERS
    rate = 4 * HEADS * SIZE * new * (cached + new / 2) / ours / 1e12
    print(
        f"{new} after {cached}, {jnp.dtype(dtype).name}: {ours * 1e6:.0f} us, {rate:.0f} TFLOP/s, "
        f"{peer / ours:.2f} times cuDNN's speed"
    )
    return peer / ours


if __name__ == "__main__":
    print_machine()
    measure(0, 8192, jnp.float8_e4m3fn)
    measure(0, 8192, jnp.bfloat16)
    measure(32768, 64, jnp.float8_e4m3fn)
    measure(32768, 1024, jnp.float8_e4m3fn)
