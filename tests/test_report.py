"""The report as a browser draws it, for pairs whose alignment is given."""

import re
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import skimage.data
import tifffile
from browser import Browser
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from selenium.webdriver import ActionChains

from drmime.config.settings import Settings
from drmime.geometry.composite import CompositeTransform
from drmime.geometry.mapping import Deformation, Mapping
from drmime.io.batch_results import Row, encode_results
from drmime.preprocessing.inputs import open_pair
from drmime.preprocessing.source import ImageRegion
from drmime.report import figures, views, write_index, write_report
from drmime.report.display import DisplayImage
from drmime.report.quality import create_quality_figure
from drmime.samples import make_sample
from drmime.transforms.quality import Quality, QualityMap
from drmime.transforms.transform import Transform
from drmime.transforms.verdict import Verdict

HISTORY = np.linspace(0, 1, 250)[:, None] * [0.3, 0.6, np.nan, 0.9]
MARKUP = "<img src=x onerror=alert(1)> & {{ 7 }} \"'é"
SAMPLE = make_sample("astronaut", rotation=30, scale=1.1, shift=(0, 0), wave=0, remap=False)


def create_result(fixed, moving, matrix, deformation=None, history=HISTORY, **changes):
    pair, settings = open_pair(fixed, moving), msgspec.to_builtins(Settings())
    grids, evidence = (pair.fixed.image.grid, pair.moving.image.grid), {"confidence": 0.93, "overlap": 0.71}
    transform = Transform(Mapping(matrix, deformation), *grids, Verdict.OK, "a match", evidence, settings, "cpu", 0, {})
    return SimpleNamespace(
        pair=pair, start=None, alignment=SimpleNamespace(history=history), transform=replace(transform, **changes)
    )


def create_quality(rows, width=512, height=512):
    """Each row is a string of "." for no content, "F" for failed and "V" for verified."""
    states = {".": Quality.NO_CONTENT, "F": Quality.FAILED, "V": Quality.VERIFIED}
    labels = np.array([[states[cell] for cell in row] for row in rows], np.uint8)
    return QualityMap((-0.5, -0.5, width - 0.5, height - 0.5), labels)


def create_expansion(rate, size):
    """A flow that magnifies by exp(rate) about the image's centre."""
    corners = rate * size * np.array([[[-1, -1], [1, -1]], [[-1, 1], [1, 1]]], float)
    return Deformation((-size / 2, -size / 2, 1.5 * size, 1.5 * size), corners, np.zeros((1, 1, 2)), 20)


def crop_centre(pixels):
    rows, columns = pixels.shape[:2]
    return pixels[rows // 3 : -rows // 3, columns // 3 : -columns // 3]


def correlate_layers(pixels):
    """How alike the green and the magenta layer are."""
    return np.corrcoef(crop_centre(pixels)[..., 0].ravel(), crop_centre(pixels)[..., 1].ravel())[0, 1]


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


@pytest.fixture
def show_report(browser, tmp_path):
    def show_report(result, **window):
        write_report(result, tmp_path / "report.html")
        browser.open(tmp_path / "report.html", **window)

    return show_report


def test_the_overlay_follows_a_remap_that_is_not_monotonic(browser, show_report):
    sample = make_sample(wave=0)
    show_report(create_result(sample.fixed, sample.moving, sample.truth.matrix))
    assert (
        correlate_layers(browser.capture_pixels("#after"))
        > 0.85
        > 0.5
        > correlate_layers(browser.capture_pixels("#before"))
    )
    show_report(create_result(sample.moving, sample.fixed, np.linalg.inv(sample.truth.matrix)))
    assert correlate_layers(browser.capture_pixels("#after")) > 0.85


def test_the_views_distinguish_aligned_from_unaligned_without_scripts(browser, show_report):
    show_report(create_result(SAMPLE.fixed, 255 - SAMPLE.moving, SAMPLE.truth.matrix), scripts=False)
    for view in ("overlay", "edges"):
        browser.select_option(view)
        assert correlate_layers(browser.capture_pixels("#before")) < 0.5
        assert min(correlate_layers(browser.capture_pixels(scene)) for scene in ("#after", "#detail2")) > 0.85
    browser.select_option("difference")
    before, after = (np.median(crop_centre(browser.capture_pixels(scene))) for scene in ("#before", "#after"))
    assert after < 8 < 30 < before


def test_checkerboard_and_swipe_show_each_image_in_its_region(browser, show_report):
    red, blue = (np.full((200, 400, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 0, 255)))
    show_report(create_result(red, blue, np.eye(3)))

    def is_moving():
        pixels = browser.capture_pixels("#after")
        rows, columns = (
            ((np.arange(n) + 0.5) / n * side).astype(int) for n, side in zip((4, 8), pixels.shape, strict=False)
        )
        return pixels[rows][:, columns, 2] > 128

    browser.select_option("checkerboard")
    squares = is_moving()
    assert (squares[1:] != squares[:-1]).all() and (squares[:, 1:] != squares[:, :-1]).all()
    browser.select_option("swipe")
    assert (is_moving() == (np.arange(8) >= 4)).all()
    scene = browser.find_one("#after")
    ActionChains(browser).move_to_element_with_offset(scene, scene.size["width"] // 4, 0).perform()
    assert (is_moving() == (np.arange(8) >= 6)).all()
    browser.select_option("fixed")
    assert not is_moving().any()
    browser.select_option("moving")
    assert is_moving().all()


def test_the_page_states_the_verdict_the_pose_and_the_deformation(browser, show_report):
    sample = make_sample("camera", rotation=-70, scale=0.8, mirror=True, shift=(0.125, 0))
    outcome = {"verdict": Verdict.UNRELIABLE, "reason": "two poses fit alike"}
    show_report(create_result(sample.fixed, sample.moving, sample.truth.matrix, create_expansion(0.1, 512), **outcome))
    text = " ".join(browser.find_one("body").text.split())
    assert browser.title.startswith("Unreliable")
    for fact in (
        "Two poses fit alike",
        "is mirrored",
        "Confidence 0.93",
        "Overlap 71%",
        "-70.0°",
        "0.800",
        "64.0, 0.0",
    ):
        assert fact in text
    assert f"{np.exp(0.2):.2f} to {np.exp(0.2):.2f}" in text
    assert f"up to {np.expm1(0.1) * np.hypot(256, 256):.1f} px" in text
    assert re.findall(r"level (\d)", text) == ["1", "2", "4"]
    assert "Not recorded" in browser.find_one("#quality").text and "failed area" not in text


def test_the_three_local_states_are_distinct_within_their_window(browser, show_report):
    image = skimage.data.camera()
    evidence = {"verified_fraction": 0.5, "start_residual_mean": 1.26, "start_residual_max": 4.0}
    quality = create_quality(["FV."], width=384)
    show_report(create_result(image, image, np.eye(3), quality=quality, evidence=evidence))
    redness = browser.capture_pixels("#quality .frame") @ [1, 0, -1]
    failed, verified, no_content, outside = map(np.median, np.array_split(redness, 4, axis=1))
    assert failed > 50 > -50 > verified and max(abs(no_content), abs(outside)) < 5
    text = " ".join(browser.find_one("body").text.split())
    for expected in ("Verified 25%", "Failed 25%", "No content 50%", "1: largest failed area", "fraction 50%"):
        assert expected in text
    assert "Start residual mean 1.3 px" in text and "Start residual max 4.0 px" in text


@pytest.mark.parametrize(
    ("verdict", "labels", "is_colour", "evidence", "expected"),
    [
        (Verdict.OK, "VV.", True, {}, set()),
        (Verdict.OK, "V" * 30 + "F", True, {}, set()),
        (Verdict.OK, "VVF", True, {}, {"quality", "fixed-mask"}),
        (Verdict.UNRELIABLE, "VFF", False, {}, {"quality", "fixed-mask", "start-points"}),
        (Verdict.UNRELIABLE, "FF.", True, {}, {"fixed-channel", "fixed-mask", "start-points"}),
        (Verdict.UNRELIABLE, None, False, {"start_residual_max": 40.0}, {"fixed-mask"}),
    ],
)
def test_the_advice_follows_the_verdict_and_the_quality_map(tmp_path, verdict, labels, is_colour, evidence, expected):
    image = SAMPLE.fixed[:64, :64] if is_colour else SAMPLE.fixed[:64, :64, 0]
    changes = {"verdict": verdict, "quality": labels and create_quality([labels], 64, 64), "evidence": evidence}
    write_report(create_result(image, image, np.eye(3), **changes), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert set(re.findall(r"--(quality|fixed-[a-z]+|start-points)</code>", page.partition("<svg")[0])) == expected
    assert ("failed area" in page) == (labels in ("VVF", "VFF", "FF."))


def test_the_evidence_has_captions(tmp_path):
    image, evidence = SAMPLE.fixed[:64, :64], {"ambiguity": 0.1, "deformation": 0.012, "strain": 0.05}
    write_report(create_result(image, image, np.eye(3), evidence=evidence), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    captioned = re.findall(r'<dt>(\w+)</dt><dd>[^<]*</dd><dd class="meaning">', page)
    assert captioned == ["Ambiguity", "Deformation", "Strain"]


def test_the_deformation_of_a_composite_is_drawn_without_its_linear_part():
    mapping = CompositeTransform([create_expansion(0.1, 512), create_expansion(0.05, 512), np.diag([3.0, 2.0, 1.0])])
    figure = figures.create_deformation_figure(mapping, (512, 512))
    assert figure.jacobian_range == pytest.approx([np.exp(0.3)] * 2, rel=1e-2)
    assert figure.max_displacement == pytest.approx(np.expm1(0.15) * np.hypot(256, 256), rel=1e-2)
    assert figures.create_deformation_figure(CompositeTransform([np.eye(3)]), (512, 512)) is None


def test_the_failure_point_is_inside_a_ring_shaped_area():
    quality = create_quality(["FFFV", "FVFV", "FFFV", "VVVF"])
    failure_xy = create_quality_figure(quality, (512, 512)).failure_xy
    assert quality.get_labels(failure_xy) == Quality.FAILED and (failure_xy < 384).all()


def stack_channels(grey):
    return np.dstack([np.roll(grey, 9 * shift, axis=0) for shift in range(7)])


def add_missing_values(grey):
    return np.where(np.random.default_rng(0).random(grey.shape) < 0.02, np.nan, grey * 1e-6).astype(np.float32)


def add_hot_pixels(grey):
    return np.where(np.random.default_rng(0).random(grey.shape) < 2e-4, 65535, grey + np.uint16(900))


@pytest.mark.parametrize(
    "encode",
    [
        add_missing_values,
        add_hot_pixels,
        stack_channels,
        lambda g: g // 12,
        lambda g: g - np.int16(3000),
        lambda g: g > 100,
    ],
    ids=["nan", "uint16", "channels", "dim", "negative", "bool"],
)
def test_any_kind_of_image_can_be_seen_on_a_phone(browser, show_report, encode):
    image = encode(skimage.data.camera()[100:400, 50:450])
    show_report(create_result(image, image, np.eye(3)), width=360, height=1400)
    assert not browser.has_horizontal_scroll()
    assert correlate_layers(browser.capture_pixels("#after")) > 0.95
    browser.select_option("moving")
    pixels = browser.capture_pixels("#before")
    assert pixels.shape[1] > 300 and pixels.std() > 40 and 60 < pixels.mean() < 190


def test_names_stay_text_and_nothing_private_or_remote_is_embedded(browser, show_report, tmp_path):
    file = tmp_path / "patient-doe" / f"{MARKUP}{'x' * 100}.tif"
    file.parent.mkdir()
    tifffile.imwrite(file, SAMPLE.fixed, description="Aperio label: patient-doe", metadata=None)
    show_report(create_result(file, file, np.eye(3), reason=MARKUP), width=360)
    assert browser.find_one("h1").text.startswith(MARKUP)
    assert browser.find_one("#reason").text == MARKUP
    assert not browser.find_all("#mirror") and not browser.has_horizontal_scroll()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "patient-doe" not in page and tmp_path.name not in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert len(page) < 500_000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image", "matrix"),
    [
        (np.zeros((64, 64), np.uint8), np.eye(3)),
        (np.full((64, 64), np.nan), np.eye(3)),
        (np.arange(3.0)[None], np.eye(3)),
        (np.tile(SAMPLE.fixed[:8], (1, 20, 1)), np.eye(3)),
        (SAMPLE.fixed, [[1, 0, 1e7], [0, 1, 0], [0, 0, 1]]),
        (SAMPLE.fixed, np.diag([1e5, 1e-5, 1])),
        (SAMPLE.fixed, [[1, 0, 0], [0, 1, 0], [-1 / 200.5, 0, 1]]),
    ],
    ids=["blank", "missing", "tiny", "narrow", "apart", "degenerate", "horizon"],
)
def test_a_degenerate_pair_still_gets_its_page(image, matrix, tmp_path):
    nothing = {
        "history": np.empty((0, 0)),
        "quality": create_quality(["F."], *image.shape[1::-1]),
        "verdict": Verdict.UNRELIABLE,
    }
    result = create_result(image, image, np.array(matrix, float), **nothing)
    write_report(result, tmp_path / "report.html", thumbnail=tmp_path / "thumbnail.jpg")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "No iteration was run" in page and not re.search(r"\b(nan|inf)\b", re.sub(r"base64,[^\"]*", "", page))
    with Image.open(tmp_path / "thumbnail.jpg") as thumbnail:
        assert max(thumbnail.size) <= 256


def test_details_hold_full_size_pixels_and_start_at_the_largest_failed_area():
    rng = np.random.default_rng(0)
    fixed = rng.integers(0, 256, (2400, 3000), np.uint8) // 2 + np.kron(
        rng.integers(0, 128, (60, 75), np.uint8), np.ones((40, 40), np.uint8)
    )
    quality = create_quality(["VVVVVVVVFV", *["V" * 10] * 4, "VFFFVVVVVV", *["V" * 10] * 2], 3000, 2400)
    result = create_result(fixed, fixed[70:, 30:], np.array([[1, 0, -30], [0, 1, -70], [0, 0, 1.0]]))
    pair, to_moving = result.pair, result.transform.mapping.to_moving
    _, after, _ = views.create_overview_scenes(pair.fixed, pair.moving, to_moving, 1024)
    details = views.create_details(
        pair.fixed, pair.moving, to_moving, after, create_quality_figure(quality, (3000, 2400)).failure_xy
    )
    assert [detail.is_failed for detail in details] == [True, False, False, False]
    assert details[0].box[0] < 750 < details[0].box[2] and details[0].box[1] < 1650 < details[0].box[3]
    covered = np.zeros(fixed.shape, int)
    for detail in details:
        left, top, right, bottom = detail.box
        covered[top:bottom, left:right] += 1
        overlap = np.asarray(detail.scene.overlap)
        for display_image in (detail.scene.fixed, detail.scene.moving):
            assert np.array_equal(np.asarray(display_image.image)[overlap], fixed[top:bottom, left:right][overlap])
    assert covered.max() == 1 and covered.sum() == 4 * 256**2


@pytest.mark.filterwarnings("error")
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    arrays.arrays(
        st.sampled_from(["u1", "i2", "u8", "f2", "f4", "f8"]), st.tuples(*[st.integers(1, 6)] * 2, st.just(1))
    )
)
def test_showing_keeps_the_order_of_values_and_marks_missing_ones(pixels):
    display_image = DisplayImage.from_region(ImageRegion(pixels), 1)
    known = np.isfinite(pixels[..., 0])
    assert np.array_equal(np.asarray(display_image.valid) > 0, known)
    shown = np.asarray(display_image.image)[known][np.argsort(pixels[known, 0])]
    assert (np.diff(shown.astype(int)) >= 0).all()


def test_a_curve_is_consistent_with_its_ticks():
    chart = figures.create_convergence_chart(np.linspace(0, 0.75, 31)[:, None])
    x, y = np.array(re.findall(r"-?\d+", chart.curves[0]), int).reshape(-1, 2).sum(axis=0) / 1000
    assert (x, 30) == pytest.approx(chart.x_ticks[-1], abs=1e-3)
    assert (1 - y) / 0.75 == pytest.approx(chart.y_ticks[-1][0] / chart.y_ticks[-1][1], rel=2e-3)


def test_the_index_lists_thousands_of_pairs_worst_first(browser, tmp_path):
    odd, failure = "a #1 100%?&é", f"/data/Doe, J/a.tif: {MARKUP}"
    rows = [Row(f"pair{i}", "ok", "a clear match", confidence=0.9 - i / 1e4) for i in range(3000)]
    rows += [Row(odd, "unreliable", "two poses", True, 0.95), Row("broken", "error", failure, fixed=MARKUP)]
    (tmp_path / "batch.json").write_text('{"kind": "table", "version": 1}')
    (tmp_path / "results.csv").write_bytes(encode_results(rows))
    result = create_result(SAMPLE.fixed, SAMPLE.moving, SAMPLE.truth.matrix)
    write_report(result, tmp_path / odd / "report.html", thumbnail=tmp_path / odd / "thumbnail.jpg")

    def list_names():
        return browser.execute_script(
            "return [...document.querySelectorAll('li:not([hidden]) h2')].map(name => name.textContent)"
        )

    browser.open(write_index(tmp_path), width=360)
    assert list_names() == ["broken", odd, *(f"pair{i}" for i in range(2999, 2905, -1))]
    assert MARKUP in browser.find_one("li").text and "mirrored" in browser.find_one("li.unreliable").text
    assert f"a.tif: {MARKUP}" in browser.find_one("li").text and "Doe" not in browser.page_source
    assert not browser.has_horizontal_scroll()
    assert correlate_layers(browser.capture_pixels("li.unreliable img")) > 0.9
    assert [image.get_property("naturalWidth") for image in browser.find_all("img")] == [256]
    browser.find_one("[type=search]").send_keys("PAIR299")
    assert len(list_names()) == 11
    browser.select_option("unreliable")
    assert list_names() == [] and browser.find_one("#none").is_displayed()
    browser.find_one("[type=search]").send_keys("\b" * 7)
    assert list_names() == [odd]
    browser.find_one("li.unreliable h2 a").click()
    assert browser.title.startswith("Aligned")
