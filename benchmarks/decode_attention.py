"""`paged_attention` for one new token, with Llama-3-8B's heads, over shuffled pages.

Each launch runs a chain of layers, each with its own cache and fed by the one before, so that the time
includes the gaps and the merge of splits, and nothing stays in the L2 cache.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from timing import print_machine, seconds_each

from pallas_kernels import PAGE_SIZE, KVPages, init_kv_pages, paged_attention

HEADS, KV_HEADS, SIZE, LAYERS = 32, 8, 128, 8


def measure(batch: int, length: int, dtype: DTypeLike) -> None:
    key, count = jax.random.key(0, impl="rbg"), batch * length // PAGE_SIZE

    @jax.jit
    def random_pages(key: jax.Array) -> KVPages:
        pages = init_kv_pages(count, KV_HEADS, SIZE, dtype)
        rows = jax.random.normal(key, pages.rows.shape, jnp.bfloat16).astype(dtype)
        return dataclasses.replace(pages, rows=rows.view(pages.rows.dtype))

    @jax.jit
    def chain(q: jax.Array, caches: list[KVPages], table: jax.Array, lengths: jax.Array) -> jax.Array:
        for pages in caches:
            q = paged_attention(q, pages, table, lengths, backend="pallas")
        return q

    caches = [random_pages(each) for each in jax.random.split(key, LAYERS)]
    q = jax.random.normal(key, (batch, 1, HEADS, SIZE), jnp.bfloat16)
    table, lengths = jax.random.permutation(key, count).reshape(batch, -1), jnp.full(batch, length)
    seconds = seconds_each(lambda: chain(q, caches, table, lengths), 30) / LAYERS
    rate = caches[0].rows.nbytes / seconds / 1e12
    print(f"{batch} x {length}, {jnp.dtype(dtype).name}: {seconds * 1e6:.1f} us, {rate:.2f} TB/s")


if __name__ == "__main__":
    print_machine()
    measure(64, 4096, jnp.float8_e4m3fn)
    measure(1, 8192, jnp.float8_e4m3fn)
    measure(64, 4096, jnp.bfloat16)
