"""The report of a series, in a browser."""

import numpy as np
import pytest
from browser import Browser
from selenium.webdriver.support.wait import WebDriverWait
from series_inputs import SHIFTS, SIDE, make_frames

from drmime.geometry.grid import ImageGrid
from drmime.geometry.mapping import Mapping, make_translation
from drmime.report.series import PreviewCollector, summarize_image, write_series_report
from drmime.series.inputs import open_series
from drmime.transforms.series import ImageAlignment, ImageInfo, Series
from drmime.transforms.verdict import Verdict

MARKUP = '</script><img src=x onerror="alert(1)">'


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


def write_report(path, count, unreliable_indices):
    """A report of the true alignments of `count` frames, whose names and reasons are markup."""
    sources = open_series(make_frames(len(SHIFTS))[0], "movie", channel=None, mask=None, plane=None, axes=None)
    grid, settings = ImageGrid((SIDE, SIDE)), {"model": "translation", "pyramid": {"size": 720}}
    images = [ImageInfo(f"{MARKUP}{index}", grid, []) for index in range(count)]
    verdicts = [Verdict.UNRELIABLE if index in unreliable_indices else Verdict.OK for index in range(count)]
    alignments = [
        ImageAlignment(Mapping(make_translation(shift)), verdict, MARKUP, 0.5)
        for shift, verdict in zip(np.resize(SHIFTS, (count, 2)), verdicts, strict=True)
    ]
    series = Series("movie", images, alignments, grid, 0, settings, "cpu", 0)
    previews = PreviewCollector(series)
    for index, alignment in enumerate(alignments):
        previews.add_image(index, sources[index % len(sources)], alignment)
    summaries = [summarize_image(series, index, alignment) for index, alignment in enumerate(alignments)]
    write_series_report(series, summaries, previews, path)
    return path


def capture_interior(browser, selector):
    return browser.capture_pixels(selector)[60:-60, 60:-60]


def test_stepping_moves_the_before_image_only(browser, tmp_path):
    browser.open(write_report(tmp_path / "report.html", 6, {1}))
    first = [capture_interior(browser, selector) for selector in ("#before", "#after")]
    assert browser.find_one("#verdict").text == "ok"
    browser.find_one("#forward").click()
    second = [capture_interior(browser, selector) for selector in ("#before", "#after")]
    before_change, after_change = np.abs(np.subtract(first, second)).mean(axis=(1, 2, 3))
    assert before_change > 3 * after_change
    assert browser.find_one("#caption").text == f"Frame 1 ({MARKUP}1): unreliable {MARKUP}"
    assert browser.find_one(".cursor").get_dom_attribute("x1") == "20%"
    assert browser.find_one(".marks").get_dom_attribute("d") == "M20.0,0V100"

    browser.select_option("overlay")
    overlays = [capture_interior(browser, selector) for selector in ("#before", "#after")]
    before_colour, after_colour = (np.abs(pixels[..., 0] - pixels[..., 1]).mean() for pixels in overlays)
    assert before_colour > 3 * after_colour
    browser.find_one("#play").click()
    WebDriverWait(browser, 10, 0.05).until(lambda _: browser.find_one("#verdict").text == "ok")
    assert browser.get_log("browser") == []


def test_report_of_10000_frames_is_small_and_shows_unreliable_ones(browser, tmp_path):
    path = write_report(tmp_path / "report.html", 10_000, {4321, *range(6000, 9000)})
    assert path.stat().st_size < 2_000_000
    browser.open(path, width=380)
    assert len(browser.find_all("*")) < 1500 and not browser.has_horizontal_scroll()
    assert browser.find_one(".verdict h2").text == "3001 of 10000 unreliable"
    browser.find_one("a[data-index]").click()
    assert browser.find_one("#name").text.startswith("Frame 4321 ")
