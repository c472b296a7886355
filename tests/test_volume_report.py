"""The report of two volumes as a browser draws it, for a pair whose alignment is given."""

from dataclasses import replace
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from browser import Browser
from known_transforms import make_rigid_motion, make_volume_transform
from PIL import Image
from scipy import ndimage
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.wait import WebDriverWait

from drmime.preprocessing.inputs import VolumePair
from drmime.preprocessing.volume_source import open_volume
from drmime.report import write_report
from drmime.report.volume_views import create_views
from drmime.transforms.quality import QualityMap
from drmime.transforms.verdict import Verdict

SIZE, SPACING = (48, 40, 12), (1, 1, 5)
MARKUP = "<img src=x onerror=alert(1)> & </script>"
FIXED = ndimage.gaussian_filter(np.random.default_rng(0).random(SIZE[::-1]), (0, 2, 2))
# Verified for x < 24; beyond that, failed for z < 6 and otherwise without content.
QUALITY = QualityMap((-0.5, -0.5, -0.5, 47.5, 39.5, 11.5), np.array([[[2, 1]], [[2, 0]]], np.uint8))


def create_result(fixed, moving, matrix=None, **changes):
    transform = make_volume_transform(fixed.grid, moving.grid, matrix)
    transform = replace(transform, settings={"model": "rigid"}, **changes)
    return SimpleNamespace(pair=VolumePair(fixed, moving), transform=transform)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("volume_report")
    fixed, moving = open_volume(FIXED, SPACING), open_volume(np.roll(FIXED, 3, axis=2), SPACING, name=MARKUP)
    shift = make_rigid_motion((0, 0, 0), SIZE, (3, 0, 0))
    result = create_result(fixed, moving, shift, quality=QUALITY, verdict=Verdict("unreliable"))
    write_report(result, directory / "report.html", thumbnail=directory / "thumbnail.jpg")
    return directory


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


@pytest.fixture
def page(browser, directory):
    browser.open(directory / "report.html", height=2400)
    WebDriverWait(browser, 30).until(lambda _: browser.find_all("body[data-ready]"))
    yield browser
    assert browser.get_log("browser") == []


def get_positions(page):
    return [page.find_one(f"#position{index}").text for index in range(3)]


def test_the_overlay_is_grey_only_after_alignment(page):
    before, after = (page.capture_pixels(f"#{row}0")[20:-20, 20:-60] for row in ("before", "after"))
    assert np.abs(after[..., 0] - after[..., 1]).mean() < 6 < 20 < np.abs(before[..., 0] - before[..., 1]).mean()
    page.select_option("difference")
    assert page.capture_pixels("#after0")[20:-20, 20:-60].mean() < 6 < after.mean()


def test_views_have_their_physical_aspect_and_text_is_escaped(page):
    sizes = [page.find_one(f"#after{index}").size for index in range(3)]
    np.testing.assert_allclose([size["width"] / size["height"] for size in sizes], [48 / 40, 48 / 60, 40 / 60], 0.02)
    assert MARKUP in page.find_one("h1").text and "Unreliable" in page.find_one(".verdict").text
    assert not page.has_horizontal_scroll()


def test_mouse_and_keyboard_step_through_the_views(page):
    assert get_positions(page) == ["z = 6", "y = 20", "x = 24"]
    page.select_option("fixed")
    canvas = page.find_one("#after0")
    ActionChains(page).move_to_element_with_offset(canvas, canvas.size["width"] // 4, 0).click().perform()
    assert get_positions(page)[2] == "x = 36"
    ActionChains(page).send_keys(Keys.ARROW_LEFT * 3).perform()
    assert get_positions(page)[0] == "z = 3"
    ActionChains(page).scroll_from_origin(ScrollOrigin.from_element(canvas), 0, 100).perform()
    WebDriverWait(page, 30).until(lambda _: get_positions(page)[0] == "z = 4")
    drawn = Image.fromarray(page.capture_pixels("#after0")[..., 2].astype(np.uint8)).resize(SIZE[:2])
    assert np.corrcoef(np.ravel(drawn), FIXED[4].ravel())[0, 1] > 0.9


def test_the_local_verdict_is_drawn_where_it_applies(page):
    pixels = page.capture_pixels("#quality1")
    rows, columns = (np.multiply(side, (0.25, 0.75)).astype(int) for side in pixels.shape[:2])
    redness = (pixels[..., 0] - pixels[..., 2])[np.ix_(rows, columns)]
    np.testing.assert_array_equal(np.sign(np.round(redness / 40)), [[-1, 1], [-1, 0]])
    assert all(text in page.find_one("#quality").text for text in ("Verified 50%", "Failed 25%", "No content 25%"))


def test_the_thumbnail_has_the_physical_aspect(directory):
    with Image.open(directory / "thumbnail.jpg") as thumbnail:
        assert thumbnail.size == (256, 213)


def test_medical_views_do_not_depend_on_the_storage_order(tmp_path):
    voxels = np.zeros((9, 11, 13), np.float32)
    voxels[6:, 8:, 10:] = 1  # Right, anterior and superior.
    image = nibabel.Nifti1Image(voxels, np.eye(4))
    image.to_filename(tmp_path / "ras.nii")
    image.as_reoriented([[2, -1], [0, 1], [1, 1]]).to_filename(tmp_path / "reoriented.nii")
    sources = open_volume(tmp_path / "ras.nii"), open_volume(tmp_path / "reoriented.nii")
    for fixed, moving in sources, sources[::-1]:
        matrix = moving.grid.pixel_from_physical @ fixed.grid.physical_from_pixel
        transform = create_result(fixed, moving, matrix).transform
        assert transform.mapping.mirrored and not transform.mirrored
        views = create_views(fixed, moving, transform, matrix)
        assert [view.name for view in views] == ["Axial", "Coronal", "Sagittal"]
        for view in views:
            np.testing.assert_array_equal(view.after, view.fixed)
            # In all three views, that corner is at the top left.
            assert (view.fixed.max(axis=0)[:3, :3] == 255).all() and (view.fixed == 255).sum() == 27
