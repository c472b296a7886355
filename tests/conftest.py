import os

import numpy as np
import pytest

from drmime import DrmimeError
from drmime.backends import select_backend

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
"""The simulator replaces CUDA for a whole process, so `make test` starts a second one for it."""

CUDA = pytest.param("cuda", id="simulator" if SIMULATED else "gpu", marks=pytest.mark.cuda)


@pytest.fixture(scope="session", params=["cpu", CUDA])
def backend(request):
    """The CPU, then the simulator or a real GPU."""
    try:
        return select_backend(request.param)
    except DrmimeError as error:
        if SIMULATED:
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def sized(backend):
    """Chooses between a size for compiled kernels and one for the simulator, which is thousands of times slower."""
    return lambda compiled, simulated: simulated if SIMULATED and backend.name == "cuda" else compiled


@pytest.fixture
def select_tolerance(backend):
    """Chooses between a tolerance for float64 and one for a GPU's float32."""
    return lambda double, single: double if backend.name == "cpu" else single


@pytest.fixture
def random():
    return np.random.default_rng(0)
