"""No result shows that a hint to the L2 cache is missing, so this reads the PTX."""

import functools
import re

import jax
import numpy as np
import pytest

from pallas_kernels import Linear, Scheme, Sum, Target, prepare, project, quantize
from tests.pallas_kernels.cards import build
from tests.pallas_kernels.references import BF16
from tests.pallas_kernels.test_decode_step import case, decode_step

pytestmark = pytest.mark.ptxas(9.0)


@pytest.fixture
def ptx_of(capfd, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    return lambda *arguments: build(9.0, *arguments) and "".join(capfd.readouterr())


def marks(ptx):
    return {"L2::cache_hint" in copy for copy in re.findall(r"cp\.async\.bulk\S*mbarrier\S*", ptx)}


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(1, {True}), (8, {True, False}), (128, {True, False}), (1024, {False})],
    ids=["only weights are copied", "activations are not marked", "nor in bands", "weights that are read again"],
)
def test_weights_that_are_read_once_leave_the_cache_first(ptx_of, tokens, expected):
    w = quantize(np.ones((192, 1280), np.float32), Scheme(4, strategy="group", group_size=32), search=False)
    x, w = np.ones((tokens, 1280), BF16), prepare(w, BF16, None, Target.H100)
    assert marks(ptx_of(lambda x, w: project(Sum.of(x), [Linear(w)], Target.H100)[0].total(), x, w)) == expected


@pytest.mark.parametrize("batch", [32, 64])
def test_so_do_a_large_batchs_pages(ptx_of, batch):
    arguments, _ = case([1] * batch, 2, 1, 64, BF16, BF16, {}, {})
    assert marks(ptx_of(functools.partial(decode_step, backend=Target.H100), *arguments)) == {batch == 64}


@pytest.mark.parametrize("batch", [1, 2])
def test_only_a_lone_token_prefetches(ptx_of, batch):
    arguments, _ = case([1] * batch, 2, 1, 64, BF16, BF16, {}, {})
    ptx = ptx_of(functools.partial(decode_step, backend=Target.H100), *arguments, np.ones((64, 256), BF16))
    assert ("cp.async.bulk.prefetch.L2" in ptx) == (batch == 1)


def test_a_prefetch_stays_within_its_arrays_and_its_room():
    from pallas_kernels.gpu.prefetch import MOST_BYTES, Prefetch

    sizes = 1000, 2**23, 2**26, 2**22, 2**20
    odd, middling, codes, scales, late = (jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes)
    ahead = Prefetch.of([odd, middling, (codes, scales), late], tokens=1)
    assert [each.size for each in ahead.arrays] == [1000, 2**26, 2**22] and ahead.sizes[0] == 896
    assert ahead.sizes[1] / ahead.sizes[2] == pytest.approx(16, rel=1e-3)
    assert MOST_BYTES - 3 * 128 < sum(ahead.sizes) <= MOST_BYTES
    assert Prefetch.of([scales, middling], tokens=1).sizes == (2**22, 2**21)
