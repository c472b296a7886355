import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not (find_spec("numba_cuda") and shutil.which("cc")), reason="needs numba-cuda and a C compiler")
def test_the_cuda_back_end_on_a_stand_in_driver():
    command = [sys.executable, "-m", "pytest", "--tb=short", Path(__file__).with_name("on_stand_in.py")]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
