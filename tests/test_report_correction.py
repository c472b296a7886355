"""Correcting a pair from its report and sorting a batch's index, in a real browser."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import fields, replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import tifffile
from browser import Browser
from commands import drmime, get_sample, read_rows, read_xy, write_points
from drmime_cli.options import parse_outputs, parse_selection, parse_settings
from drmime_cli.register import register_images
from PIL import ExifTags, Image
from scipy import ndimage
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait
from test_report import MARKUP, create_result

from drmime import Outputs, Selection, load_settings
from drmime.io.batch_results import Row, encode_results
from drmime.registration.start import Start
from drmime.report import write_index, write_report
from drmime.report.command import RegisterCommand
from drmime.report.page import write_pair_page

PRIVATE_NAME = "Doe's $HOME `slides` é"


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


def click_pixel(browser, role, xy, size, pixel_aspect=1):
    """Click the pixel `xy` of an image of `size`, which fits its square viewport and is centred in it."""
    viewport = browser.find_one(f"#{role}-pane .viewport")
    extent = np.multiply(size, (1, pixel_aspect))
    offset = ((np.add(xy, 0.5) / size) - 0.5) * extent / extent.max() * viewport.size["width"]
    browser.click_at(viewport, offset + viewport.size["width"] / 2)


def read_table_points(browser):
    cells = [cell.text for cell in browser.find_all("#point-table td:nth-child(2), #point-table td:nth-child(3)")]
    return [json.loads(f"[{cell}]") for cell in cells]


def run_in_shell(command):
    """Let a shell run `command`, and return the arguments that it passes to drmime."""
    script = f"drmime() {{ printf '%s\\0' \"$@\"; }}\n{command}"
    return subprocess.check_output(["sh", "-c", script], cwd="/", text=True).split("\0")[:-1]


def test_a_failed_pair_of_a_batch_is_corrected_from_its_report(browser, tmp_path):
    inputs, output_directory = tmp_path / PRIVATE_NAME, tmp_path / "it's a batch"
    inputs.mkdir()
    fixed, linear, shift = get_sample().fixed[..., 1], np.array([[1, 0.9], [0, 0.42]]), np.array([-90, 20])
    tifffile.imwrite(inputs / "f.ome.tif", fixed, metadata={"PhysicalSizeX": 2.0, "PhysicalSizeY": 2.0})
    tifffile.imwrite(inputs / "-m;.tif", ndimage.affine_transform(fixed, linear[::-1, ::-1], shift[::-1], (300, 160)))
    moving_xy = np.array([[50, 80], [130, 60], [120, 220], [30, 240]])
    write_points(inputs / "m.csv", moving_xy[:3] + 9)
    write_points(inputs / "f.csv", (moving_xy[:3] + 9) @ linear.T + shift)
    table = inputs / "pairs.csv"
    table.write_text("name,fixed,moving,fixed_points,moving_points,stain\nskewed,f.ome.tif,-m;.tif,f.csv,m.csv,HE\n")
    batch_command = ("batch", table, "-o", output_directory, "--seed", 3)
    assert drmime(*batch_command).exit_code == 3
    assert float(read_rows(output_directory / "results.csv")[0]["landmark_error"]) > 20
    assert "slides" not in (output_directory / "skewed/report.html").read_text()

    browser.open(output_directory / "index.html")
    browser.find_one("li.unreliable h2 a").click()
    for xy in moving_xy:
        click_pixel(browser, "fixed", linear @ xy + shift, (256, 240))
        click_pixel(browser, "moving", xy, (160, 300))
    arguments = run_in_shell(browser.copy_text("#copy"))
    assert drmime(*arguments).exit_code == 0 and "--seed 3" in shlex.join(arguments)

    (row,) = read_rows(output_directory / "results.csv")
    assert (row["verdict"], row["stain"]) == ("ok", "HE") and float(row["landmark_error"]) < 1
    browser.refresh()
    assert browser.title.startswith("Aligned") and "4 pairs" in browser.find_one("#start-points").text
    assert re.search(r"3 pairs. Mean residual 0.\d px \(\d.\d\d µm\)", browser.find_one("#landmarks").text)
    browser.find_one("#correction summary").click()
    assert len(read_table_points(browser)) == 8
    browser.find_one("#handoff a").click()
    assert f"Landmark error {float(row['landmark_error']):.2f} px" in browser.find_one("li.ok").text
    assert "1 kept" in drmime(*batch_command).stdout and read_rows(output_directory / "results.csv") == [row]


def locate_spot(browser, role):
    """The centroid of the red pixels in a screenshot, from the viewport's corner."""
    redness = (browser.capture_pixels(f"#{role}-pane .viewport") @ [1, -1, 0] - 60).clip(0)
    return np.add(ndimage.center_of_mass(redness)[::-1], 0.5)


def test_clicks_give_stored_full_size_pixels_in_any_view(browser, tmp_path):
    def draw_spot(size, x, y):
        pixels = np.full((*size[::-1], 3), 140, np.uint8)
        pixels[y - 10 : y + 11, x - 10 : x + 11] = 255, 0, 0
        return pixels

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(draw_spot((2501, 1703), 1400, 700)).save(tmp_path / "f.jpg", exif=exif, quality=95)
    metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 1.0}
    tifffile.imwrite(tmp_path / "m.ome.tif", draw_spot((1601, 900), 700, 380), photometric="rgb", metadata=metadata)
    write_report(create_result(tmp_path / "f.jpg", tmp_path / "m.ome.tif", np.eye(3)), tmp_path / "report.html")
    browser.open(tmp_path / "report.html")
    browser.find_one("#correction summary").click()
    click_pixel(browser, "moving", (100, 800), (1601, 900), pixel_aspect=2)
    np.testing.assert_allclose(read_table_points(browser)[1], (100, 800), atol=4)
    browser.find_one("#undo").click()
    for role in ("fixed", "moving"):
        viewport = browser.find_one(f"#{role}-pane .viewport")
        for name in ("zoomIn", "rotate", "zoomIn", "mirror"):
            browser.find_one(f"#{role}-pane [name={name}]").click()
        ActionChains(browser, duration=0).drag_and_drop_by_offset(viewport, 20, 30).perform()
        preview = browser.find_one(f"#{role}-pane .preview")
        previous_matrix = preview.get_dom_attribute("transform")
        wheel = "arguments[0].dispatchEvent(new WheelEvent('wheel', {ctrlKey: true, deltaY: -100, ...arguments[1]}))"
        box = browser.execute_script("return arguments[0].getBoundingClientRect()", viewport)
        browser.execute_script(wheel, viewport, {"clientX": box["x"] + 250, "clientY": box["y"] + 250})
        assert preview.get_dom_attribute("transform") != previous_matrix
        browser.click_at(viewport, locate_spot(browser, role))
    np.testing.assert_allclose(read_table_points(browser), [(1400, 700), (700, 380)], atol=0.9)


def test_points_are_moved_deleted_restored_and_saved(browser, tmp_path):
    image, points = get_sample().fixed, np.array([[40, 40], [200, 50], [120, 200.0]])
    result = create_result(image, image, np.eye(3))
    result.start = Start(points, np.add(points, (3, 4)), binding=True)
    paths = tmp_path / PRIVATE_NAME / "f.tif", tmp_path / f"{MARKUP}.tif"
    command = RegisterCommand.create(paths, {}, result.transform, tmp_path)
    write_pair_page(result, tmp_path / "report.html", command=command)
    browser.open(tmp_path / "report.html")
    assert "Mean residual 5.0 px." in browser.find_one("#start-points").text
    browser.find_one("#correction summary").click()
    original = read_table_points(browser)

    browser.find_one("[aria-label='Delete pair 2']").click()
    assert read_table_points(browser) == original[:2] + original[4:]
    ActionChains(browser, duration=0).double_click(browser.find_one("#moving-pane [data-index='0'] circle")).perform()
    assert read_table_points(browser) == original[4:] and not browser.find_one("#handoff").is_displayed()
    for _ in range(2):
        browser.find_one("#undo").click()
    assert read_table_points(browser) == original
    marker = browser.find_one("#fixed-pane [data-index='0'] circle")
    ActionChains(browser, duration=0).drag_and_drop_by_offset(marker, 50, 0).perform()
    expected = read_table_points(browser)
    assert expected[0][0] > 55 and expected[1:] == original[1:]

    downloads = tmp_path / "down loads"
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(downloads)})
    browser.find_one("#save").click()
    WebDriverWait(browser, 30, 0.05).until(lambda _: len(list(downloads.glob("*.csv"))) == 2)
    browser.find_one("[name=downloadDirectory]").clear()
    browser.find_one("[name=downloadDirectory]").send_keys(str(downloads))
    _, *images, _, fixed_file, moving_file, _, output_directory, _ = run_in_shell(browser.copy_text("#copy"))
    assert tuple(map(Path, images)) == paths and Path(output_directory) == tmp_path
    assert Path(fixed_file).parent == downloads
    assert (read_xy(fixed_file).tolist(), read_xy(moving_file).tolist()) == (expected[::2], expected[1::2])

    browser.open(Path(shutil.copy(tmp_path / "report.html", downloads)), width=360)
    browser.find_one("#correction summary").click()
    WebDriverWait(browser, 30, 0.05).until(lambda _: browser.find_one("#missing-paths").is_displayed())
    assert "slides" not in browser.page_source and not browser.has_horizontal_scroll()
    assert all("report-paths.css" in entry["message"] for entry in browser.get_log("browser"))


def test_the_command_has_every_original_option(tmp_path, monkeypatch):
    (tmp_path / "deep/real").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/real")
    monkeypatch.chdir(tmp_path / "link")
    selection = Selection(
        **{each.name: tmp_path / each.name if "mask" in each.name else "0" for each in fields(Selection)}
    )
    selection = replace(selection, axes="CYX", spacing=(0.5, 2.0))
    outputs = Outputs(interpolation="cubic", widen=True, valid_mask=True, jpeg=True)
    settings, image = load_settings("paper", ["search.scale=1.5"]), np.zeros((8, 8), np.uint8)
    transform = create_result(
        image, image, np.eye(3), settings=json.loads(msgspec.json.encode(settings)), seed=5
    ).transform
    command = RegisterCommand.create(
        (tmp_path / "f", tmp_path / "m"), selection.keywords | vars(outputs), transform, tmp_path / "link"
    )
    arguments = [each if isinstance(each, str) else os.path.realpath(command.paths[each]) for each in command.arguments]
    options = register_images.make_context("register", arguments).params
    assert (parse_selection(options), parse_outputs(options), parse_settings(options)) == (selection, outputs, settings)
    assert (options["fixed"], options["seed"]) == (tmp_path / "f", 5)


def test_the_index_of_ten_thousand_pairs_is_light_and_sorts(browser, tmp_path):
    doses = ["1 000", "9", "-1,5", "", "n/a", "2e3"]
    rows = [
        Row(
            f"p{index}",
            "ok",
            "a clear match",
            False,
            0.9 - index / 1e5,
            landmark_error=float(index % 7000),
            columns=columns,
        )
        for index in range(10_000)
        for columns in [{MARKUP: doses[index] if index < len(doses) else ""}]
    ]
    (tmp_path / "batch.json").write_text('{"kind": "table", "version": 1}')
    (tmp_path / "results.csv").write_bytes(encode_results(rows))
    browser.open(write_index(tmp_path))
    assert (tmp_path / "index.html").stat().st_size < 1_500_000
    assert browser.execute_script("return document.querySelectorAll('*').length") < 2000

    def list_names(count):
        return [name.text for name in browser.find_all("li h2")[:count]]

    browser.find_one("[value=landmark_error]").click()
    assert list_names(2) == ["p6999", "p6998"]
    browser.find_one("option:last-child").click()
    assert list_names(6) == ["p2", "p1", "p0", "p5", "p4", "p9999"] and f"{MARKUP}: -1,5" in browser.find_one("li").text
    browser.find_one("[name=reverse]").click()
    assert list_names(6) == ["p5", "p0", "p1", "p2", "p4", "p9999"]
    browser.find_one("[value=confidence]").click()
    browser.find_one("#next").click()
    browser.refresh()
    assert list_names(2) == ["p96", "p97"]
    browser.open(tmp_path / "index.html", scripts=False)
    assert browser.find_one("li").text.startswith("p9999 ok")
