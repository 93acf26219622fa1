"""Each operation is checked four ways: on XLA, lowered for CUDA, in the interpreter, and on a Hopper GPU."""

import dataclasses
import functools

import jax
import pytest

from pallas_kernels import Target

HOPPER = dataclasses.replace(Target.H100, backend="pallas")

lowers = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
interprets = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs jax 0.12")


def execute(backend, operation, arguments, verify, **changes):
    verify(
        jax.jit(functools.partial(operation, backend=dataclasses.replace(Target.of(backend), **changes)))(*arguments)
    )


def lower(operation, arguments, verify, **changes):
    traced = jax.jit(functools.partial(operation, backend=dataclasses.replace(HOPPER, **changes))).trace(*arguments)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def interpret(operation, arguments, verify, **changes):
    from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        execute(HOPPER, operation, arguments, verify, **changes)
    assert not get_races().races_found


WAYS = {
    "xla": functools.partial(execute, "xla"),
    "lowered": lower,
    "interpreted": interpret,
    "hopper": functools.partial(execute, "pallas"),
}


@pytest.fixture(
    params=[
        "xla",
        pytest.param("lowered", marks=[pytest.mark.lowering, lowers]),
        pytest.param("interpreted", marks=[pytest.mark.slow, interprets]),
        pytest.param("hopper", marks=pytest.mark.gpu),
    ]
)
def check(request):
    """`check(operation, arguments, verify, **changes)` verifies `operation(*arguments, backend=a changed Target)`."""
    return WAYS[request.param]
