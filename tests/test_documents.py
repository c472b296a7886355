import re
import shlex
import shutil
from pathlib import Path

import pytest
from commands import drmime, write_pairs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_OTHER_MACHINES = re.compile(r"--device cuda|--scheduler")
RUNNABLE = re.compile(r"^(```python|drmime \w+( -|$| \w+\.))", re.MULTILINE)
# The examples of cpab.md need PyTorch, so they run with the layer's tests.
WITH_EXAMPLES = [page for page in PAGES if RUNNABLE.search(page.read_text()) and page.name != "cpab.md"]
IN_BOTH_LANGUAGES = {"README.md", "usage.md", "batch.md", "warping.md", "other-tools.md"}


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run_as_written(page, tmp_path, monkeypatch):
    write_pairs(tmp_path, 1)
    monkeypatch.chdir(tmp_path)
    shutil.copy("f0.tif", "fixed.tif")
    shutil.copy("m0.tif", "moving.tif")
    Path("cells.csv").write_text("x,y\n10,20\n")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    if page.name in IN_BOTH_LANGUAGES:
        assert {language for language, _ in blocks} == {"sh", "python"}
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for line in code.splitlines():
            if line.startswith("drmime ") and not NEEDS_OTHER_MACHINES.search(line):
                assert drmime(*shlex.split(line, comments=True)[1:]).exit_code == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
