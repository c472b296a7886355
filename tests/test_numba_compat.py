"""Numba's private API is used in one module, and only with the versions that pyproject.toml allows."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata, util
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
COMPAT_MODULE = ROOT / "drmime/backends/numba_compat.py"
PUBLIC_MODULES = {"numba", "numba.extending", "numba.cuda", "numba.cuda.extending", "llvmlite", "llvmlite.ir"}
PRIVATE_NAME = re.compile(r"^numba\.core\b|\._(?!_)")


def get_dotted_name(node, aliases):
    if isinstance(node, ast.Attribute):
        parent = get_dotted_name(node.value, aliases)
        return parent and f"{parent}.{node.attr}"
    return aliases.get(node.id) if isinstance(node, ast.Name) else None


def find_private_names(source):
    """The private modules and names of Numba and llvmlite that `source` imports or reads as attributes."""
    nodes, modules, aliases = list(ast.walk(ast.parse(source))), set(), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
            aliases |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
            aliases |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = {*aliases.values(), *filter(None, (get_dotted_name(node, aliases) for node in nodes))}
    private = (modules - PUBLIC_MODULES) | set(filter(PRIVATE_NAME.search, names))
    return sorted(name for name in private if name.partition(".")[0] in ("numba", "llvmlite"))


@pytest.mark.parametrize(
    "source",
    [
        "import numba.core.types",
        "from numba import core",
        "from numba.cuda.dispatcher import CUDADispatcher",
        "from numba.extending import _Intrinsic",
        "import numba as nb; nb.core.caching",
        "def run():\n from numba import cuda\n cuda._internal()",
    ],
)
def test_private_names_are_detected(source):
    assert find_private_names(source)


def test_only_numba_compat_uses_private_names():
    paths = [path for package in ("drmime", "cli") for path in (ROOT / package).rglob("*.py")]
    assert [path for path in paths if find_private_names(path.read_bytes())] == [COMPAT_MODULE]


@pytest.mark.parametrize("name", ["numba", "llvmlite", "numba-cuda"])
def test_installed_version_is_within_the_declared_bounds(name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    (specifier,) = {requirement.specifier for requirement in requirements if requirement.name == name}
    assert {clause.operator for clause in specifier} == {">=", "<"}
    if not util.find_spec(name.replace("-", "_")):
        pytest.skip(f"{name} is not installed")
    assert metadata.version(name) in specifier


@pytest.mark.skipif(not util.find_spec("numba_cuda"), reason="needs numba-cuda")
def test_importing_the_cuda_backend_leaves_numpy_unchanged():
    code = "import numpy, drmime.backends.cuda, numba.cuda.np.arrayobj; assert not hasattr(numpy, 'row_stack')"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "0"})
