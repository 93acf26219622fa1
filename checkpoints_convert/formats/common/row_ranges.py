"""Cutting a fused matrix into its parts, and stacking experts into one matrix. No value changes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.errors import UnsupportedError
from pallas_kernels import Grid, QuantizedArray, can_concatenate, stackable, view_rows


def cut(fused: StoredTensor, start: int, stop: int) -> StoredTensor:
    """Rows `start` to `stop`, or those entries of a bias."""
    whole = fused.outline
    assert whole is not None

    def outline() -> Any:
        return view_rows(whole(), start, stop)

    return dataclasses.replace(
        fused, read=lambda: view_rows(fused.read(), start, stop), nbytes=outline().nbytes, outline=outline
    )


def stack(experts: Mapping[str, StoredTensor]) -> StoredTensor:
    """One matrix with the rows of these, which are given by their names."""
    (first_name, first), *others = experts.items()
    like = first.outline and first.outline()
    for name, expert in others:
        own = expert.outline and expert.outline()
        if any(getattr(each, "column_order", None) is not None for each in (like, own)):
            raise UnsupportedError(f"{first_name} and its fellow experts have act-order, which qjax cannot stack")
        if expert.source != first.source or not _are_alike(like, own):
            raise UnsupportedError(
                f"{name} ({expert.source}) is not stored like {first_name} ({first.source}); "
                "qjax runs a layer's experts as one matrix, so they need one scheme"
            )

    def read() -> np.ndarray | QuantizedArray:
        parts: list[Any] = [stackable(expert.read()) for expert in experts.values()]
        if not isinstance(parts[0], QuantizedArray):
            return np.concatenate(parts)
        columns = zip(*(part.grids for part in parts), strict=True)
        grids = [Grid(np.concatenate([grid.values for grid in same]), same[0].block) for same in columns]
        planes = tuple(map(np.concatenate, zip(*(part.planes for part in parts), strict=True)))
        rows, width = parts[0].shape
        return parts[0].with_grids(grids, shape=(len(parts) * rows, width), planes=planes)

    def outline() -> np.ndarray | QuantizedArray:
        def taller(leaf: np.ndarray) -> np.ndarray:
            return np.broadcast_to(np.zeros((), leaf.dtype), (len(experts) * len(leaf), *leaf.shape[1:]))

        whole = jax.tree.map(taller, one := stackable(like))
        is_packed = isinstance(one, QuantizedArray)
        return dataclasses.replace(whole, shape=(len(experts) * one.shape[0], one.shape[1])) if is_packed else whole

    nbytes = first.nbytes if like is None else stackable(like).nbytes
    return StoredTensor(first.source, read, first.sparsity, nbytes and nbytes * len(experts), first.outline and outline)


def _are_alike(a: Any, b: Any) -> bool:
    if not isinstance(a, QuantizedArray) or not isinstance(b, QuantizedArray):
        return type(a) is type(b)
    return can_concatenate(a, b) and [grid.block for grid in a.grids] == [grid.block for grid in b.grids]
