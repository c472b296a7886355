"""The kernel cache, through new processes that compile one small kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import drmime
from drmime.backends.linking import ObjectCode, link_function

CODE = """
import logging, drmime.cpab
logging.basicConfig(level="INFO")
space = drmime.cpab.CPAB(1, 1)
print(drmime.__file__, space.velocity([[0.3, 0.4]], [1.0] * space.dim))
"""


def run_kernel(cache_directory, cwd=None, code=CODE, **variables):
    environment = os.environ | {"DRMIME_CACHE_DIR": str(cache_directory)} | variables
    command = [sys.executable, "-B", "-c", code]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=True)


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    process = run_kernel(directory)
    assert process.stderr.count("Compiling") == 1
    return directory, process.stdout


def zero_middle(content):
    return content[: len(content) // 2] + bytes(512) + content[len(content) // 2 + 512 :]


@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-1000], zero_middle])
def test_a_damaged_entry_costs_one_compilation(filled_cache, tmp_path, damage):
    directory, expected = filled_cache
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    (entry,) = tmp_path.rglob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    first, second = run_kernel(tmp_path), run_kernel(tmp_path)
    assert first.stdout == second.stdout == expected
    assert "Compiling" in first.stderr and not second.stderr


@pytest.mark.parametrize("blocked", ["directory", "entry"])
def test_an_unwritable_cache_costs_a_compilation(filled_cache, tmp_path, blocked):
    """Permissions do not stop root, so a file takes the name of the directory, or a directory that of the entry."""
    directory, expected = filled_cache
    (entry,) = directory.rglob("*.kernel")
    if blocked == "directory":
        (tmp_path / entry.parent.name).touch()
    else:
        (tmp_path / entry.relative_to(directory)).mkdir(parents=True)
    process = run_kernel(tmp_path)
    assert process.stdout == expected
    assert process.stderr.count("set DRMIME_CACHE_DIR") == 1 and "Traceback" not in process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME")
def test_the_default_cache_is_outside_the_package(tmp_path):
    package = tmp_path / "site" / "drmime"
    shutil.copytree(Path(drmime.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    before = sorted(package.rglob("*"))
    process = run_kernel("", cwd=package.parent, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert process.stdout.startswith(str(package))
    assert list(tmp_path.glob("cache/drmime/*/*.kernel")) and sorted(package.rglob("*")) == before


def test_a_cached_kernel_runs_without_numba_and_a_later_import_succeeds(filled_cache):
    directory, expected = filled_cache
    epilogue = "import sys; assert 'numba' not in sys.modules; import numba; assert numba._helperlib.c_helpers"
    assert run_kernel(directory, code=CODE + epilogue).stdout == expected


def test_an_entry_with_an_undefined_symbol_is_not_linked():
    assert link_function(ObjectCode(b"", "wrapper", "environment", ["drmime_undefined_symbol"])) is None
