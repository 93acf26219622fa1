"""Fixtures for all rows of the matrix, which docs/testing.md describes."""

import jax
import numpy as np
import pytest

from qjax.testing import check_teacher_forced


@pytest.fixture
def teacher_forced(request, record_property):
    """`check_teacher_forced`, with the gap listed at the end of the run."""

    def check(llm, outputs, tolerance):
        # The float32 tolerances leave no room for a GPU's TF32.
        with jax.default_matmul_precision("highest" if llm.summary().dtype == np.float32 else None):
            gap = check_teacher_forced(llm, outputs, tolerance=tolerance)
        record_property("gap", (request.node.name.removeprefix("test_"), "forced", gap, tolerance))

    return check
