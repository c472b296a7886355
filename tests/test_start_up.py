"""The work that `register` overlaps or caches at start-up."""

import threading
from dataclasses import replace

import jinja2
import numpy as np
import pytest

from drmime.errors import DrmimeError
from drmime.io.arrays import open_array
from drmime.outputs.preloading import preload_pair
from drmime.preprocessing.inputs import open_pair
from drmime.report import template_cache


def render_template(source):
    """Return the text, and whether the template was compiled."""
    loader, compilations = jinja2.DictLoader({"page": source}), []
    environment = jinja2.Environment(loader=loader, bytecode_cache=template_cache.TemplateCache())
    compile_source = environment.compile
    environment.compile = lambda *arguments: compilations.append(arguments) or compile_source(*arguments)
    return environment.get_template("page").render(value=3), bool(compilations)


def test_a_template_is_compiled_only_if_it_changed_or_its_entry_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(template_cache, "get_cache_directory", lambda: tmp_path)
    assert [render_template("{{ value }}") for _ in range(2)] == [("3", True), ("3", False)]
    assert render_template("{{ value + 1 }}") == ("4", True)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-20] + bytes(20))
    assert [render_template("{{ value + 1 }}") for _ in range(2)] == [("4", True), ("4", False)]


def test_templates_render_without_a_writable_cache(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setattr(template_cache, "get_cache_directory", lambda: tmp_path / "cache")
    assert render_template("{{ value }}") == ("3", True)


@pytest.mark.parametrize("failing_index", [0, 1])
def test_preloading_raises_a_decoder_error_and_joins_its_threads(failing_index):
    def raise_decoder_error(page, box):
        raise DrmimeError("damaged")

    images = [open_array(np.ones((64, 64), np.uint8)) for _ in range(2)]
    level = replace(images[failing_index].levels[0], read=raise_decoder_error)
    images[failing_index] = replace(images[failing_index], levels=(level,))
    pair, threads = open_pair(*images), set(threading.enumerate())
    with pytest.raises(DrmimeError, match="damaged"), preload_pair(pair, 32, for_warp=True, for_report=True):
        pass
    assert set(threading.enumerate()) <= threads
