import jax
import pytest


@pytest.fixture(autouse=True)
def _quick(quick_compiles):
    """Every model here is tiny."""


@pytest.fixture
def two_devices():
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
