"""All of a delta layer between its projections, for one or a few new tokens a sequence, on Hopper.

A block is four warpgroups, and takes one value head. Each loads a quarter of the matrix's rows straight into registers.
While those travel, they share out the head's query, key, value and gates, and leave them convolved in shared memory.
Each then takes the tokens in turn and writes its rows back in place, and they pool their outputs for the norm. A row
lies within eight threads. All of it is float32. A lone token's blocks also ask for the MLP's first weights.

The heads that share a key are a cluster. All of them read its tails, so the first writes those only once all have.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref, along_columns, along_rows
from pallas_kernels.gpu.prefetch import Prefetch
from pallas_kernels.recurrent.tokens import NORM_EPS, DeltaState, DeltaTokens, Route

WARPGROUPS, THREADS = 4, 128
MATRIX = plgpu.Layout.TILED(plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
Channels = Float32[Array, " run"]


class Run(NamedTuple):
    """Some channels: where they start in the projection, and in the block's query, key, value and gates."""

    start: Any
    place: Any
    size: int

    def load(self, ref: Ref) -> Channels:
        """Gates lie beyond the taps and the tails, of which they get any."""
        layout = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1) if self.size == THREADS else PER_ROW
        return _load(ref.at[pl.ds(jnp.minimum(self.start, ref.shape[0] - self.size), self.size)], layout)


def _runs(tokens: DeltaTokens, key_head: Any, head: Any, group: Any) -> list[Run]:
    """Warpgroup `group`'s. Where too few are left, it does its first again."""
    (value_size,), key_size, keys = tokens.gain.shape, tokens.key_size, tokens.key_heads * tokens.key_size
    size = THREADS if key_size % THREADS == value_size % THREADS == 0 else THREADS // 2
    query, value, all_places = key_head * key_size, head * value_size, 2 * (key_size + value_size)
    later = (
        (key_size, keys + query),
        (2 * key_size, 2 * keys + value),
        (all_places - value_size, tokens.taps.shape[0] + value),
    )

    def run(first: int) -> Run:
        place = jnp.where(first + group * size < all_places, first, 0) + group * size
        start = query + place
        for boundary, own in later:
            start = jnp.where(place >= boundary, own + place - boundary, start)
        return Run(start, place, size)

    return [run(first) for first in range(0, all_places, WARPGROUPS * size)]


def _load(ref: Ref, layout: Any) -> Float32[Array, "..."]:
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def _summed(terms: Ref, load: Callable[[Ref], Array]) -> Array:
    return functools.reduce(operator.add, (load(terms.at[term]).astype(jnp.float32) for term in range(terms.shape[0])))


def _where(condition: Any, x: Array, otherwise: Any) -> Array:
    """For a scalar condition, which Mosaic does not spread by itself."""
    return jnp.where(jnp.broadcast_to(condition.astype(jnp.int32), x.shape) > 0, x, otherwise)


def _softplus(x: Float32[Array, ""]) -> Float32[Array, ""]:
    """Mosaic has no `log1p`. Where 1 + small would lose its digits, a series keeps them."""
    small = jnp.exp(jnp.minimum(x, -x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return jnp.maximum(x, 0) + jnp.where(small < 1 / 32, series, jnp.log(1 + small))


def _convolved(window: list[Channels], taps: list[Channels], position: Any) -> Channels:
    """As `DeltaTokens.convolved`, for one token after its tails."""
    seen = (_where(position >= len(taps) - 1 - index, each, 0) for index, each in enumerate(window))
    return functools.reduce(operator.add, map(operator.mul, seen, taps))


def _unit(ref: Ref, rows: int) -> Float32[Array, "rows K"]:
    x = _load(ref, PER_COLUMN)
    return along_columns(x * lax.rsqrt((x * x).sum(axis=0) + NORM_EPS), rows)


@functools.partial(jax.jit, static_argnames="out_dtype")
def advance(
    tokens: DeltaTokens,
    positions: Int32[Array, "B T"],
    state: DeltaState,
    route: Route,
    upcoming: Sequence[Any],
    out_dtype: np.dtype,
) -> tuple[Float[Array, "B T heads V"], DeltaState]:
    (batch, width), (_, heads, value_size, key_size) = positions.shape, state.matrices.shape
    held, held_tails = jax.new_ref(state.matrices), jax.new_ref(state.tails)
    (channels, tap_count), sharing, rows = tokens.taps.shape, heads // tokens.key_heads, value_size // WARPGROUPS

    def each_token(take: Callable[[Any, Any], Any], start: Any) -> Any:
        return take(0, start) if width == 1 else lax.fori_loop(0, width, take, start)

    def delta_tokens(
        given: Any, positions_gmem: Ref, route_gmem: Route, ahead: Any, out_gmem: Ref, *scratch: Ref
    ) -> None:
        mixed_smem, out_smem, numbers_smem, meetings, tails_read = scratch
        b, key_head, group = map(lax.axis_index, ("sequence", "key_head", "group"))
        sharer = lax.axis_index("sharer") if sharing > 1 else 0
        h, own = key_head * sharing + sharer, pl.ds(group * rows, rows)
        source, target, runs = route_gmem.sources[b, 0], route_gmem.targets[b, 0], _runs(given, key_head, h, group)

        def convolve(token: Any, tails: list[list[Channels]]) -> list[list[Channels]]:
            position, kept = positions_gmem[b, token], []
            strength, step = (_summed(given.narrow.at[:, b, token, at], lambda ref: ref[...]) for at in (h, heads + h))
            for run, own_taps, old in zip(runs, taps, tails, strict=True):
                new = _summed(given.wide.at[:, b, token], run.load).astype(tokens.dtype).astype(jnp.float32)
                mixed = _where(run.start < channels, _convolved([*old, new], own_taps, position), new)
                mosaic.store(mixed_smem.at[token, pl.ds(run.place, run.size)], jax.nn.silu(mixed))
                kept.append([_where(position >= 0, *pair) for pair in zip([*old[1:], new], old, strict=True)])
            for at, number in enumerate((-jnp.exp(log_rate) * _softplus(step + step_bias), jax.nn.sigmoid(strength))):
                numbers_smem[group, token, at] = jnp.where(position >= 0, number, 0)
            return kept

        def take(token: Any, matrix: Float32[Array, "rows K"]) -> Float32[Array, "rows K"]:
            q, k = (_unit(mixed_smem.at[token, pl.ds(start, key_size)], rows) for start in (0, key_size))
            v = _load(mixed_smem.at[token, pl.ds(2 * key_size + group * rows, rows)], PER_ROW)
            matrix *= jnp.exp(numbers_smem[group, token, 0])
            matrix += along_rows((v - (matrix * k).sum(axis=1)) * numbers_smem[group, token, 1], key_size) * k
            mosaic.store(out_smem.at[token, own], (matrix * q).sum(axis=1) * key_size**-0.5)
            return matrix

        def finish(token: Any, _: None) -> None:
            whole, out = _load(out_smem.at[token], PER_COLUMN), _load(out_smem.at[token, own], PER_ROW)
            out *= lax.rsqrt((whole * whole).sum(axis=0) * (1 / value_size) + given.eps) * gain
            gates = _load(mixed_smem.at[token, pl.ds(2 * key_size + value_size + group * rows, rows)], PER_ROW)
            mosaic.store(out_gmem.at[b, token, h, own], (out * gates).astype(out_dtype))

        taps = [[run.load(given.taps.at[:, index]) for index in range(tap_count)] for run in runs]
        gain, slot = _load(given.gain.at[own], PER_ROW), jnp.maximum(source, 0)
        log_rate, step_bias = (each[h].astype(jnp.float32) for each in (given.log_rate, given.step_bias))
        tails = [[run.load(held_tails.at[slot, index]) for index in range(tap_count - 1)] for run in runs]
        matrix = _load(held.at[slot, h, own], MATRIX)
        tails = each_token(convolve, tails)
        if ahead is not None:
            ahead.start((b * heads + h) * WARPGROUPS + group, batch * heads * WARPGROUPS)
        mosaic.meet(meetings, 0)
        if sharing > 1:
            plgpu.barrier_arrive(tails_read)
        matrix = each_token(take, _where(source >= 0, matrix, 0))
        mosaic.meet(meetings, 1)
        pl.when(target >= 0)(lambda: mosaic.store(held.at[target, h, own], matrix))
        each_token(finish, None)
        if sharing > 1:
            plgpu.barrier_wait(tails_read)
        for run, kept in zip(runs, tails, strict=True):

            @pl.when((target >= 0) & (run.start < channels) & ((sharer == 0) | (run.place >= 2 * key_size)))
            def _(run: Run = run, kept: list[Channels] = kept) -> None:
                for index, tail in enumerate(kept):
                    mosaic.store(held_tails.at[target, index, pl.ds(run.start, run.size)], tail)

    out = plgpu.kernel(
        delta_tokens,
        out_type=jax.ShapeDtypeStruct((batch, width, heads, value_size), out_dtype),
        scratch_types=[
            *(plgpu.SMEM((width, size), jnp.float32) for size in (2 * (key_size + value_size), value_size)),
            plgpu.SMEM((WARPGROUPS, width, 2), jnp.float32),
            plgpu.Barrier(num_arrivals=WARPGROUPS, num_barriers=2),
            plgpu.ClusterBarrier(collective_axes=("sharer",), num_arrivals=WARPGROUPS) if sharing > 1 else None,
        ],
        grid=(batch, tokens.key_heads),
        grid_names=("sequence", "key_head"),
        cluster=(sharing,) if sharing > 1 else (),
        cluster_names=("sharer",) if sharing > 1 else (),
        num_threads=WARPGROUPS,
        thread_name="group",
        # Meetings order every access.
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
    )(tokens, positions, route, Prefetch.of(upcoming, batch * width))
    return out, DeltaState(jax.freeze(held_tails), jax.freeze(held))
