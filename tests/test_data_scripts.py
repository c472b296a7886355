"""The data scripts, run as users run them, on archives made here and a server on loopback."""

import csv
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from commands import drmime
from external_programs import require_programs
from PIL import Image
from scipy import ndimage

SCRIPTS = Path(__file__).parents[1] / "data_scripts"


def run_script(script, *arguments):
    command = [sys.executable, SCRIPTS / f"{script}.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"no_proxy": "127.0.0.1"})


def assert_refused(process, cause, output_directory):
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1), process.stderr
    assert cause in process.stderr
    assert not output_directory.exists() and not list(output_directory.parent.glob(".*"))


def read_files(*directories):
    return {
        file.relative_to(root): file.read_bytes() for root in directories for file in root.rglob("*") if file.is_file()
    }


def save_noise(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(list(file.name.encode())).integers(0, 256, (300, 300), np.uint8)).save(file)


@pytest.fixture
def fire(tmp_path):
    directory = tmp_path / "FIRE"
    (directory / "Ground Truth").mkdir(parents=True)
    for name in ("A01", "S01"):
        for side in "12":
            save_noise(directory / "Images" / f"{name}_{side}.jpg")
        np.savetxt(directory / "Ground Truth" / f"control_points_{name}_1_2.txt", np.arange(40).reshape(10, 4))
    return directory


@pytest.fixture
def archive_server(fire, tmp_path):
    """FIRE as a 7z archive, and the address of a server that serves it `whole`, `cut` short or `damaged`."""
    require_programs("7z")
    subprocess.run(["7z", "a", "FIRE.7z", "FIRE"], cwd=tmp_path, check=True, capture_output=True)
    archive_bytes = (tmp_path / "FIRE.7z").read_bytes()
    bodies = {
        "/whole": archive_bytes,
        "/cut": archive_bytes[:5000],
        "/damaged": archive_bytes[:5000] + bytes(99) + archive_bytes[5099:],
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in bodies else 404)
            self.send_header("Content-Length", len(archive_bytes))
            self.end_headers()
            self.wfile.write(bodies.get(self.path, b""))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield archive_bytes, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fire_is_downloaded_checked_and_laid_out(fire, archive_server, tmp_path):
    archive, address = archive_server
    process = run_script(
        "fire", tmp_path / "out", "--url", f"{address}/whole", "--sha256", hashlib.sha256(archive).hexdigest()
    )
    assert process.stdout.strip() == str(tmp_path / "out")
    assert "1 A, 1 S, but the official set has 71 S" in process.stderr
    assert read_files(tmp_path / "out") == read_files(fire)


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [("absent", [], "404"), ("cut", [], "5000 of"), ("damaged", [], "unpacked"), ("whole", ["--sha256", "0"], "SHA")],
)
def test_a_bad_download_leaves_nothing(archive_server, tmp_path, path, options, cause):
    assert_refused(
        run_script("fire", tmp_path / "out", "--url", f"{archive_server[1]}/{path}", *options), cause, tmp_path / "out"
    )


def test_an_incomplete_directory_is_rejected_and_nothing_is_replaced(fire, tmp_path):
    (fire / "Images" / "A01_2.jpg").unlink()
    (fire / "Ground Truth" / "control_points_S01_1_2.txt").write_text("1 2 3")
    before = read_files(fire)
    process = run_script("fire", tmp_path / "out", "--archive", fire)
    assert_refused(process, "A01_2.jpg", tmp_path / "out")
    assert "control_points_S01_1_2.txt" in process.stderr
    assert "not empty" in run_script("synthetic", fire).stderr
    assert read_files(fire) == before


def test_anhir_is_put_together_from_a_split_zip_and_the_landmarks(tmp_path):
    require_programs("7z", "zip")
    slides = "lung_1/scale-25pc"
    for stain in ("HE", "S1", "S2"):
        save_noise(tmp_path / "images" / slides / f"{stain}.png")
    (tmp_path / "landmarks" / slides).mkdir(parents=True)
    for stain in ("HE", "S1"):
        (tmp_path / "landmarks" / slides / f"{stain}.csv").write_text(",X,Y\n1,20,30\n")
    cover = tmp_path / "dataset_medium.csv"
    cover.write_text(
        ",Source image,Source landmarks,Target image,Target landmarks,status\n"
        f"0,{slides}/S1.png,{slides}/S1.csv,{slides}/HE.png,{slides}/HE.csv,training\n"
        f"1,{slides}/S1.png,{slides}/S1.csv,{slides}/S2.png,{slides}/S2.csv,evaluation\n"
    )
    subprocess.run(["zip", "-qr", "-s", "64k", "../dataset_medium.zip", "."], cwd=tmp_path / "images", check=True)
    subprocess.run(["zip", "-qr", "landmarks.zip", "landmarks"], cwd=tmp_path, check=True)
    downloads = sorted(tmp_path.glob("*.*"))

    process = run_script("anhir", tmp_path / "out", *downloads)
    assert "2 pairs; 1 have target landmarks" in process.stderr
    expected = read_files(tmp_path / "images", tmp_path / "landmarks") | {Path(cover.name): cover.read_bytes()}
    assert read_files(tmp_path / "out") == expected

    output_directory, images = tmp_path / "other", tmp_path / "dataset_medium.zip"
    assert_refused(run_script("anhir", output_directory, cover, images), f"{slides}/HE.csv", output_directory)
    assert_refused(run_script("anhir", output_directory, images), "cover table", output_directory)
    (tmp_path / "dataset_medium.z02").unlink()
    assert_refused(run_script("anhir", output_directory, cover, images), "lack a part", output_directory)


def test_synthetic_landmarks_correspond(tmp_path):
    assert run_script("synthetic", tmp_path, "--pairs", "4", "--seed", "3").returncode == 0
    rows = list(csv.DictReader((tmp_path / "pairs.csv").read_text().splitlines()))
    assert len(rows) == 4
    for row in rows:
        fixed, moving = (
            ndimage.map_coordinates(
                np.atleast_3d(Image.open(tmp_path / row[side]))[..., 0] / 255,
                np.loadtxt(tmp_path / row[f"{side}_points"], delimiter=",", skiprows=1, usecols=(2, 1)).T,
            )
            for side in ("fixed", "moving")
        )
        assert len(fixed) > 30 and np.median(np.abs(0.5 + 0.5 * np.cos(1.6 * np.pi * fixed) - moving)) < 0.015


def test_the_synthetic_set_is_registered_and_scored(tmp_path):
    run_script("synthetic", tmp_path / "set", "--pairs", "4")
    results = tmp_path / "results"
    assert drmime("batch", tmp_path / "set" / "pairs.csv", "-o", results).exit_code == 0
    figures = json.loads(drmime("evaluate", results, "--json").stdout)
    assert (figures["pairs"], figures["robustness"]) == (4, 1) and figures["max_px"] < 1
    assert (results / "index.html").read_text(encoding="utf-8").count("thumbnail.jpg") == 4
