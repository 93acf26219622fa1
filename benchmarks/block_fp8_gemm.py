"""`w8a8_block_fp8_matmul` beside cuBLAS's block scaling, in alternating rounds on normal random codes.

Both run long enough to reach the card's power limit. cuBLAS is reached through `torch._scaled_mm`,
so this script alone needs PyTorch.
"""

import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from timing import print_machine, seconds_each

from pallas_kernels import w8a8_block_fp8_matmul

SHAPES = [(4096, 7168, 16384), (4096, 13824, 4096), (4096, 4096, 4096)]


def rates(ours: Callable[[], object], peer: Callable[[], object], teraflop: float) -> list[float]:
    calls = round(50 / teraflop)  # about 50 ms a round, so that the wait at its end counts for nothing
    rounds = [
        (seconds_each(ours, calls), seconds_each(peer, calls, lambda _: torch.cuda.synchronize())) for _ in range(4)
    ]
    return [teraflop / statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(m: int, n: int, k: int) -> None:
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 4)
    a, b = (
        jax.random.normal(key, (rows, k)).astype(jnp.float8_e4m3fn) for key, rows in zip(keys[:2], (m, n), strict=True)
    )
    a_scales, b_scales = jax.random.uniform(keys[2], (m, k // 128)), jax.random.uniform(keys[3], (n // 128, k // 128))
    multiply = jax.jit(lambda *operands: w8a8_block_fp8_matmul(*operands, backend="pallas"))

    peer_a, peer_b = (torch.from_dlpack(x.view(jnp.uint8)).view(torch.float8_e4m3fn) for x in (a, b))
    peer_scales = torch.from_dlpack(a_scales).t().contiguous().t(), torch.from_dlpack(b_scales).t()

    def peer() -> torch.Tensor:
        return torch._scaled_mm(peer_a, peer_b.t(), *peer_scales, out_dtype=torch.bfloat16)

    ours, theirs = rates(lambda: multiply(a, b, a_scales, b_scales), peer, 2 * m * n * k / 1e12)
    print(f"{m} x {n} x {k}: {ours:.0f} TFLOP/s, cuBLAS {theirs:.0f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    print_machine()
    for shape in SHAPES:
        compare(*shape)
