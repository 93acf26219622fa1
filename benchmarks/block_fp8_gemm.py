"""`w8a8_block_fp8_matmul` beside cuBLAS's block scaling, on normal random codes.

With many rows the two alternate, each for long enough to reach the card's power limit. With few, a product is quicker
than its launch, so each side runs one graph of products over different weights. cuBLAS is reached through
`torch._scaled_mm`, so this script needs PyTorch.
"""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import timing
import torch

from pallas_kernels import pad_to, round_up, w8a8_block_fp8_matmul

WEIGHT_SHAPES = [(7168, 16384), (13824, 4096), (4096, 4096)]
FEW_ROWS, MANY_ROWS = (1, 16, 64, 128), 4096
BLOCK = 128
# Twenty times the L2 cache, and longer to read than a graph takes to launch.
CHAIN_BYTES = 10**9
CUBLAS_ROW_MULTIPLE = 4

Operand = tuple[jax.Array, jax.Array]  # codes and scales
PeerOperand = tuple[torch.Tensor, torch.Tensor]


class Comparison(NamedTuple):
    """Seconds for one product."""

    shape: tuple[int, int, int]
    ours: float
    cublas: float

    @property
    def ratio(self) -> float:
        return self.cublas / self.ours

    def __str__(self) -> str:
        m, n, k = self.shape
        if m > max(FEW_ROWS):
            teraflop = 2 * m * n * k / 1e12
            figures = f"{teraflop / self.ours:.0f} TFLOP/s, cuBLAS {teraflop / self.cublas:.0f}"
        else:
            figures = f"{self.ours * 1e6:.1f} us, cuBLAS {self.cublas * 1e6:.1f}"
        return f"{m} x {n} x {k}: {figures}, ratio {self.ratio:.2f}"


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_operand(seed: int, rows: int, columns: int, rows_per_scale: int) -> Operand:
    codes_key, scales_key = jax.random.split(jax.random.key(seed, impl="rbg"))
    codes = jax.random.normal(codes_key, (rows, columns)).astype(jnp.float8_e4m3fn)
    return codes, jax.random.uniform(scales_key, (rows // rows_per_scale, columns // BLOCK))


@jax.jit
def multiply(a: Operand, b: Operand) -> jax.Array:
    return w8a8_block_fp8_matmul(a[0], b[0], a[1], b[1], backend="pallas")


@jax.jit
def multiply_in_turn(a: Operand, weights: list[Operand]) -> jax.Array:
    """One entry of each product. The barriers keep XLA from trimming, merging or overlapping them."""
    product, corners = multiply(a, weights[0]), []
    for codes, scales in weights[1:]:
        product, scales = jax.lax.optimization_barrier((product, scales))
        corners.append(product[0, 0])
        product = multiply(a, (codes, scales))
    return jnp.stack([*corners, jax.lax.optimization_barrier(product)[0, 0]])


def to_torch(codes: jax.Array, scales: jax.Array) -> PeerOperand:
    return torch.from_dlpack(codes.view(jnp.uint8)).view(torch.float8_e4m3fn), torch.from_dlpack(scales)


def peer_activations(a: Operand) -> PeerOperand:
    """Padded, and with scales stored by columns, as cuBLAS needs. Neither step is timed."""
    codes, scales = to_torch(*(pad_to(x, (round_up(len(x), CUBLAS_ROW_MULTIPLE), x.shape[1])) for x in a))
    return codes, scales.t().contiguous().t()


def peer_multiply(a: PeerOperand, b: PeerOperand) -> torch.Tensor:
    return torch._scaled_mm(a[0], b[0].t(), a[1], b[1].t(), out_dtype=torch.bfloat16)


def graphed(launch: Callable[[], object]) -> Callable[[], None]:
    launch()
    graph = torch.cuda.CUDAGraph()
    # By default, a CUDA call from one of JAX's threads would spoil the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        launch()
    return graph.replay


def alternate(ours: Callable[[], object], peer: Callable[[], object], calls: int, turns: int) -> list[float]:
    """The median seconds of a call to each."""
    jax.block_until_ready(ours())
    peer()
    torch.cuda.synchronize()
    rounds = [
        (timing.seconds_each(ours, calls), timing.seconds_each(peer, calls, lambda _: torch.cuda.synchronize()))
        for _ in range(turns)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare_many_rows(m: int, n: int, k: int) -> Comparison:
    a, b = random_operand(0, m, k, 1), random_operand(1, n, k, BLOCK)
    peer_a, peer_b = peer_activations(a), to_torch(*b)
    calls = round(50e12 / (2 * m * n * k))  # about 50 ms a round, so that the wait at its end counts for nothing
    seconds = alternate(lambda: multiply(a, b), lambda: peer_multiply(peer_a, peer_b), calls, turns=4)
    return Comparison((m, n, k), *seconds)


def compare_few_rows(m: int, n: int, k: int) -> Comparison:
    count = -(-CHAIN_BYTES // (n * k))
    a, weights = random_operand(0, m, k, 1), [random_operand(1 + index, n, k, BLOCK) for index in range(count)]
    peer_a, peer_weights = peer_activations(a), [to_torch(*b) for b in weights]
    peer = graphed(lambda: [peer_multiply(peer_a, b) for b in peer_weights])
    seconds = alternate(lambda: multiply_in_turn(a, weights), peer, calls=40, turns=1)
    return Comparison((m, n, k), *(each / count for each in seconds))


def compare(m: int) -> list[Comparison]:
    """`m` rows times each of `WEIGHT_SHAPES`."""
    compare_one = compare_many_rows if m > max(FEW_ROWS) else compare_few_rows
    return [compare_one(m, n, k) for n, k in WEIGHT_SHAPES]


if __name__ == "__main__":
    timing.print_machine()
    for rows in (MANY_ROWS, *FEW_ROWS):
        print(*compare(rows), sep="\n", flush=True)
