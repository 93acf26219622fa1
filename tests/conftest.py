"""Devices, checkpoint folders and command-line options for all tests."""

import gc
import os
import re
from pathlib import Path

# JAX reads these when it starts. Parallel workers share one card, so none may claim most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Each warpgroup in the kernel interpreter may block one of XLA's threads, and a cluster has six.
os.environ.setdefault("PJRT_NPROC", "12")
# On a GPU, autotuning takes minutes for the tests' many small shapes. The engine's steps do without it too.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
# Processes that tests start would otherwise keep compiled programs in the home folder.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax
import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
ZOO = REPOSITORY / "tests" / "data" / "zoo"


def pytest_addoption(parser):
    group = parser.getgroup("parity")
    group.addoption("--checkpoints", type=Path, default=ZOO, metavar="DIR", help="a folder with an index.json")
    group.addoption("--dtype", choices=["float32", "bfloat16"], help="default: float32 on a CPU, else bfloat16")
    backends = ["auto", "pallas", "mma", "mma-cp.async", "xla"]
    group.addoption("--backend", choices=backends, default="auto", help="as in qjax.load, or mma as on an A100")
    group.addoption("--tensor-parallel-size", type=int, default=1, metavar="N", help="as in qjax.load")
    group.addoption("--optimize", action="store_true", help="let XLA optimize a CPU's machine code")
    group.addoption("--card", type=float, metavar="8.6", help="run the tests that compile for this compute capability")
    group.addoption("--exhaustive", action="store_true", help="the whole parity suite, not a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: downloads a real checkpoint; runs only if -m names this marker")
    config.addinivalue_line(
        "markers", "exhaustive: outside the parity suite's default sample; runs only with --exhaustive"
    )
    config.addinivalue_line(
        "markers", "ptxas(*cards): compiles for the --card, if that is one of these or none is named"
    )
    config.addinivalue_line("markers", "slow: too long for `make test`; runs only if -m names this marker, as CI does")


def names_marker(config, name):
    return bool(re.search(rf"\b{name}\b", config.getoption("markexpr")))


def pytest_collection_modifyitems(config, items):
    wanted = {name: names_marker(config, name) for name in ("hub", "slow")}
    wanted["exhaustive"] = config.getoption("exhaustive")
    kept, dropped, card = [], [], config.getoption("card")
    for item in items:
        ptxas = item.get_closest_marker("ptxas")
        is_for_the_card = ptxas is not None and (not ptxas.args or card in ptxas.args) if card else ptxas is None
        is_wanted = is_for_the_card and all(wanted.get(marker.name, True) for marker in item.iter_markers())
        (kept if is_wanted else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_collection_finish():
    """Going through all that has been imported, again and again, takes a few percent of a run."""
    gc.freeze()
    gc.set_threshold(50_000)


def has_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs a Hopper GPU")


def pytest_runtest_logreport(report):
    """Each program for a CPU takes some of the 65,530 memory maps that Linux allows a process."""
    maps = Path("/proc/self/maps")
    if report.duration > 2 and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        from qjax.compiling import compiler

        compiler._jobs.clear()
        jax.clear_caches()
        gc.collect()


def pytest_terminal_summary(terminalreporter):
    """List what tests gave to `record_property("gap", ...)`. Reports carry it back from xdist's workers."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    gaps = sorted(value for report in reports for name, value in report.user_properties if name == "gap")
    if gaps:
        terminalreporter.section("mean log-probability gaps")
        width = max(len(case) for case, *_ in gaps)
        for case, route, gap, tolerance in gaps:
            terminalreporter.line(f"{case:<{width}} {route:<9} {gap:9.2e} of {tolerance:8.1e} {gap / tolerance:5.0%}")


@pytest.fixture(scope="session", autouse=True)
def quick_compiles(pytestconfig, tmp_path_factory):
    """On a CPU, optimizing a tiny model's machine code takes far longer than running it. And many tests load one."""
    optimizes = pytestconfig.getoption("optimize") or names_marker(pytestconfig, "hub")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu" and not optimizes)
    own = tmp_path_factory.getbasetemp()
    of_the_run = own.parent if hasattr(pytestconfig, "workerinput") else own
    jax.config.update("jax_compilation_cache_dir", os.environ.get("QJAX_TEST_CACHE") or str(of_the_run / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.config.update("jax_enable_compilation_cache", True)


@pytest.fixture(scope="session")
def on_hopper():
    return has_hopper()


@pytest.fixture(scope="session")
def card(pytestconfig):
    return pytestconfig.getoption("card")


@pytest.fixture(scope="session")
def zoo():
    """The committed test checkpoints."""
    return ZOO


@pytest.fixture(scope="session")
def shared():
    """Larger test data, kept beside the repository."""
    folder = REPOSITORY.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder ../shared")
    return folder
