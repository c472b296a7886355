"""`points`, `warp` and `export`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from drmime_cli.main import main
from known_transforms import make_transform, similarity, texture

from drmime.geometry.grid import ImageGrid

IMAGE = texture((40, 60))
COMMANDS = ["points {} in.csv --from moving -o out.csv", "warp {} in.tif -o out.tif", "export {} --to itk -o out.tfm"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for verdict in ("ok", "unreliable"):
        make_transform((60, 40), (60, 40), similarity(shift=(5, 0)), verdict=verdict).save(f"{verdict}.json")
    tifffile.imwrite("in.tif", IMAGE)
    Path("in.csv").write_text("name,x,y\na,10,20\n")


def run_command(command):
    return CliRunner().invoke(main, command, catch_exceptions=False)


@pytest.mark.parametrize(("source", "x"), [("moving", 5), ("fixed", 15)])
def test_points(source, x):
    assert run_command(f"points ok.json in.csv --from {source} -o out.csv").exit_code == 0
    assert Path("out.csv").read_text() == f"name,x,y\na,{x}.000000,20.000000\n"


def test_dash_is_refused_as_output():
    assert run_command("points ok.json in.csv --from moving -o -").exit_code == 2
    assert not Path("-").exists()


def test_warp_with_its_options():
    result = run_command("warp ok.json in.tif -o out.tif --from fixed --widen --fill 7 --valid-mask valid.tif")
    assert result.exit_code == 0 and "x=0, y=0" in result.stdout
    assert np.array_equal(tifffile.imread("out.tif"), np.pad(IMAGE, ((0, 0), (5, 0)), constant_values=7))
    assert tifffile.imread("valid.tif")[0].tolist() == [0] * 5 + [255] * 60


def test_matrix_export_reports_the_omitted_deformation():
    make_transform((60, 40), (60, 40), bend=1).save("bent.json")
    assert "omits the deformation" in run_command("export bent.json --to matrix -o a.txt").stderr
    assert "omits" not in run_command("export ok.json --to matrix -o b.txt").stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_unreliable_transform_is_applied_with_a_warning(command):
    result = run_command(command.format("unreliable.json"))
    assert result.exit_code == 3 and "unreliable: made for a test" in result.stderr
    assert Path(command.split()[-1]).stat().st_size > 0


@pytest.mark.parametrize("command", COMMANDS)
def test_existing_output_needs_overwrite(command):
    output = Path(command.split()[-1])
    output.write_text("earlier")
    result = run_command(command.format("ok.json"))
    assert result.exit_code == 1 and result.stderr.count("\n") == 1 and output.read_text() == "earlier"
    assert run_command(command.format("ok.json") + " --overwrite").exit_code == 0 and output.read_bytes() != b"earlier"
    assert "is an input" in run_command(command.format("ok.json") + " --overwrite -o ok.json").stderr


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("transform", ["missing.json", "in.tif", "in.csv"])
def test_bad_transform_gives_one_line(command, transform):
    result = run_command(command.format(transform))
    assert result.exit_code == 1 and result.stderr.count("\n") == 1 and transform in result.stderr
    assert not Path(command.split()[-1]).exists()


@pytest.mark.parametrize(("option", "expected"), [("", [10, 80]), ("--origin corner", [9.5, 80])])
def test_physical_points(option, expected):
    grids = {"fixed": ImageGrid((60, 40), (0.5, 0.5)), "moving": ImageGrid((60, 40), (1, 2))}
    replace(make_transform((60, 40), (60, 40), np.diag([2, 1, 1])), **grids).save("sized.json")
    Path("sized.csv").write_text("X,Y\n2.5,20\n")
    assert run_command(f"points sized.json sized.csv --from fixed --physical {option} -o out.csv").exit_code == 0
    assert np.loadtxt("out.csv", delimiter=",", skiprows=1).tolist() == expected
