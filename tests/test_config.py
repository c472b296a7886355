import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from drmime import DrmimeError, Settings, load_settings
from drmime.config.loading import format_yaml, list_presets


def load_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_text(text, encoding)
    return load_settings(tmp_path / "mine.yaml")


def test_default_preset_is_the_schema_defaults():
    assert load_settings() == Settings()


def test_presets_are_found_when_python_starts_in_a_clone(tmp_path):
    # There the clone's package hides the installed one.
    for directory in ("drmime", "configs"):
        shutil.copytree(
            Path(__file__).parents[1] / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__py*")
        )
    (tmp_path / "configs/only_here.yaml").write_text("model: rigid")
    program = "import drmime; print(drmime.load_settings('only_here').model)"
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == "rigid\n", run.stderr


@pytest.mark.parametrize("preset", list_presets())
def test_printed_preset_reads_back_the_same(tmp_path, preset):
    loaded = load_settings(preset)
    assert load_text(tmp_path, format_yaml(loaded)) == load_settings(loaded) == loaded


def test_every_printed_setting_is_explained():
    lines = format_yaml(Settings()).splitlines()
    for above, line in zip(["", *lines], lines, strict=False):
        if re.match(r" *\w+: ", line):
            assert re.match(r" *# ", above), line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_documented_file_changes_only_what_it_states(tmp_path, encoding):
    example = re.search(r"```yaml\n(.*?)```", (Path(__file__).parents[1] / "docs/settings.md").read_text(), re.S)[1]
    loaded = load_text(tmp_path, example, encoding)
    assert (loaded.model, loaded.search.rotation, loaded.search.mirror) == ("similarity+cpab", 20, False)
    assert loaded.pyramid == Settings().pyramid


def test_later_overrides_win_and_keep_other_keys():
    loaded = load_settings({"search": {"mirror": False, "rotation": 5}}, ["search.rotation=9", "search.rotation=1e-1"])
    assert (loaded.search.mirror, loaded.search.rotation) == (False, 0.1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.miror=false", "'search.miror'.*nearest is 'search.mirror'"),
        ("mirror=false", "nearest is 'search.mirror'"),
        ("search.rotation=200", "search.rotation cannot be 200.*at most 180"),
        ("search.rotation=.nan", "search.rotation cannot be nan"),
        ("pyramid.size=big", "pyramid.size cannot be 'big'; expected a whole number"),
        ("model=afine", "model cannot be 'afine'; expected one of .*affine"),
        ("search=3", "search is a section"),
        ("model", "expected KEY=VALUE"),
    ],
)
def test_bad_override_is_named(override, message):
    with pytest.raises(DrmimeError, match=message):
        load_settings("default", [override])


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 20_000, "nested more than 16"),
        (BOMB, "more than 8 aliases"),
        ("#" * 70_000, "at most 64 KiB"),
        ("model: rigid\nmodel: affine", "line 2: 'model' is given twice"),
        ("search:\n\tmirror: false", "line 2"),
        ("model: !!python/object/apply:print [1]", "not valid YAML"),
        ("model: 2020-13-45", "month"),
        ("search: &s {mirror: *s}", "search.mirror cannot be"),
        ("- model", "expected `key: value`"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_file_gets_one_line_naming_it(tmp_path, text, message):
    with pytest.raises(DrmimeError, match=f"mine.yaml: .*{message}") as caught:
        load_text(tmp_path, text)
    assert "\n" not in str(caught.value)


def test_unknown_preset_lists_the_presets():
    with pytest.raises(DrmimeError, match=r"defualt.*presets: .*default"):
        load_settings("defualt")


@settings(derandomize=True, deadline=None)
@given(st.floats(0, 180), st.booleans())
def test_values_survive_printing(rotation, mirror):
    loaded = load_settings({"search": {"rotation": rotation, "mirror": mirror}})
    again = load_settings(yaml.safe_load(format_yaml(loaded)))
    assert (again.search.rotation, again.search.mirror) == (rotation, mirror)


PIECES = [
    *"[]{}:,-?&*!|>'\"#\n \t\0a1.",
    "!!int ",
    "!!bool ",
    "!!set ",
    "!!timestamp ",
    "<<: ",
    "mirror: ",
    "&a ",
    "*a",
]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_gives_settings_or_a_message(text):
    with contextlib.suppress(DrmimeError):
        assert isinstance(load_settings("default", [f"search={text}"]), Settings)
