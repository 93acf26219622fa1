import jax
import pytest


@pytest.fixture
def two_devices():
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
