"""Times the speed table's rows that set one kernel against a vendor's."""

import jax
import jax.numpy as jnp
from table_results import Result
from table_rows import Work


def time_gemm(work: Work) -> Result:
    import block_fp8_gemm  # The attention row does without PyTorch.
    import torch

    comparisons = block_fp8_gemm.compare(work.batch)
    machine = f"{_machine()}, torch {torch.__version__}"
    return Result(min(each.ratio for each in comparisons), machine, note="; ".join(map(str, comparisons)))


def time_attention(work: Work) -> Result:
    import prefill_attention

    return Result(float(prefill_attention.measure(0, work.input_len, jnp.float8_e4m3fn)), _machine())


def _machine() -> str:
    return f"{jax.devices()[0].device_kind}, jax {jax.__version__}"
