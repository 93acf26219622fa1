"""Each operation is checked on XLA, lowered for CUDA, in the interpreter, as simulated PTX, and on a Hopper GPU."""

import dataclasses
import functools
from unittest import mock

import jax
import pytest

from pallas_kernels import Target
from tests.pallas_kernels.cards import target_of
from tests.pallas_kernels.simulating import simulated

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


def interpret(operation, arguments, verify, target=HOPPER, **changes):
    from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        execute(target, operation, arguments, verify, **changes)
    assert not get_races().races_found


def simulate(operation, arguments, verify, **changes):
    with simulated(8.0):  # Kernels are traced once for each target, so this one has a name of its own.
        execute(target_of(8.0, name="simulated"), operation, arguments, verify, **changes)


def as_on_ampere(operation, arguments, verify, **changes):
    """Mosaic then writes `cp.async`, which later cards run too."""
    with mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", return_value=(8, 0)):
        execute("mma", operation, arguments, verify, **changes, capability=8.0)


WAYS = {
    "xla": functools.partial(execute, "xla"),
    "lowered": lower,
    "interpreted": interpret,
    "hopper": functools.partial(execute, "pallas"),
    "mma-interpreted": functools.partial(interpret, target=target_of(10.0)),
    "mma-simulated": simulate,
    "mma-tma": functools.partial(execute, "mma"),
    "mma-cp.async": as_on_ampere,
}
MARKS = {
    "lowered": [pytest.mark.lowering, lowers],
    "interpreted": [pytest.mark.slow, interprets],
    "mma-interpreted": [pytest.mark.exhaustive, interprets],
    "mma-simulated": [pytest.mark.ptxas(8.0)],
    **dict.fromkeys(("hopper", "mma-tma", "mma-cp.async"), (pytest.mark.gpu,)),
}
RARE_MARKS = MARKS | {"mma-simulated": [*MARKS["mma-simulated"], pytest.mark.exhaustive]}


def pytest_generate_tests(metafunc):
    if "check" in metafunc.fixturenames:
        is_hoppers = metafunc.definition.get_closest_marker("hopper_only")
        ways = [way for way in WAYS if not (is_hoppers and way.startswith("mma"))]
        marks = MARKS if metafunc.definition.get_closest_marker("simulated") else RARE_MARKS
        metafunc.parametrize("check", [pytest.param(way, marks=marks.get(way, ())) for way in ways], indirect=True)


@pytest.fixture
def check(request):
    """`check(operation, arguments, verify, **changes)` verifies `operation(*arguments, backend=a changed Target)`."""
    return WAYS[request.param]
