"""The hint leans on how Mosaic writes its copies, and no result shows that it is missing. So this reads the PTX."""

import re

import numpy as np
import pytest

from pallas_kernels import Linear, Scheme, Sum, Target, prepare, project, quantize
from tests.pallas_kernels.cards import build
from tests.pallas_kernels.references import BF16

pytestmark = pytest.mark.ptxas(9.0)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(1, {True}), (8, {True, False}), (128, {True, False}), (1024, {False})],
    ids=["only weights are copied", "activations are not marked", "nor in bands", "weights that are read again"],
)
def test_weights_that_are_read_once_leave_the_cache_first(capfd, monkeypatch, tokens, expected):
    w = quantize(np.ones((192, 1280), np.float32), Scheme(4, strategy="group", group_size=32), search=False)
    x, w = np.ones((tokens, 1280), BF16), prepare(w, BF16, None, Target.H100)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    build(9.0, lambda x, w: project(Sum.of(x), [Linear(w)], Target.H100)[0].total(), x, w)
    copies = re.findall(r"cp\.async\.bulk\S*mbarrier\S*", "".join(capfd.readouterr()))
    assert {"L2::cache_hint" in copy for copy in copies} == expected
