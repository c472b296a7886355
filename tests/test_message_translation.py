"""The library's parameters, as the command line shows them."""

import click
import numpy as np
import pytest
import tifffile
from commands import drmime, get_error_line, read_rows, write_pairs
from drmime_cli.main import main
from drmime_cli.translation import translate_message
from hypothesis import given, settings
from hypothesis import strategies as st

from drmime import DrmimeError, register_batch
from drmime.batch import work


def create_context(command, **arguments):
    context = click.Context(main.commands[command], click.Context(main))
    context.params = arguments
    return context


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("register", 'a.tif: give `fixed_plane="Z=3"`.', "a.tif: give --fixed-plane Z=3."),
        ("register", 'use `overwrite=True`, or `device="cpu"`', "use --overwrite, or --device cpu"),
        ("register", 'try `fixed_channel="CD 3"` (`images=False`)', "try --fixed-channel 'CD 3' (--no-images)"),
        ("register", "set `fill=`", "set `drmime warp --fill`"),
        ("register", "set `unknown=1`", "set `unknown=1`"),
        ("warp", "check `source=` and `target=`; give `scale=0.25`", "check --from and --to; give --scale 0.25"),
        ("points", 'give `columns=("x", "y")`', "give --columns x,y"),
        ("batch", "a `jobs=` b.tif: lower `jobs=`", "a `jobs=` b.tif: lower --jobs"),
    ],
)
def test_parameters_become_options(command, message, expected):
    assert translate_message(create_context(command), message) == expected


def test_start_names_the_option_that_was_given():
    assert translate_message(create_context("register"), "check `start=`") == "check --start"
    assert translate_message(create_context("register", start_points=("a", "b")), "`start=`") == "--start-points"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["`seed=1`", "`", " ", "a", ".", "/", "=", ": ", "("]), max_size=6).map("".join))
def test_an_argument_is_never_altered(text):
    message = f"cannot read x{text}y; use `overwrite=True`"
    expected = f"cannot read x{text}y; use --overwrite"
    assert translate_message(create_context("register", fixed=f"x{text}y"), message) == expected


def test_errors_name_parameters_in_python_and_options_on_the_command_line(tmp_path):
    table = write_pairs(tmp_path / "my `seed=1` data", 1)
    with pytest.raises(DrmimeError, match="`fixed=` requires"):
        register_batch(table, tmp_path / "out", fixed=table)
    line = get_error_line(drmime("batch", table, "-o", tmp_path / "out", "--fixed", table))
    assert f"{table}: is not a directory; --fixed requires" in line


def test_batch_reasons_are_translated(tmp_path, monkeypatch):
    def exhaust_memory(*arguments):
        raise MemoryError

    tifffile.imwrite(tmp_path / "a.tif", np.zeros((64, 64), np.uint8))
    (tmp_path / "pairs.csv").write_text("fixed,moving\na.tif,a.tif\n")
    monkeypatch.setattr(work, "register_pairs", exhaust_memory)
    assert register_batch(tmp_path / "pairs.csv", tmp_path / "out").rows[0].reason.endswith("lower `jobs=`")
    assert "lower --jobs" in drmime("batch", tmp_path / "pairs.csv", "-o", tmp_path / "out").stderr
    assert read_rows(tmp_path / "out/results.csv")[0]["reason"].endswith("lower --jobs")
