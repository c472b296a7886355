"""DICOM files and series, compared with what SimpleITK reads from them."""

import os

import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

from drmime.errors import DrmimeError
from drmime.io.arrays import to_array
from drmime.io.opening import inspect_image, open_image, open_image_at_plane

STORED = np.random.default_rng(0).integers(0, 4096, (5, 12, 16)).astype(np.uint16)
PATIENT = "Doe^Jane"
ORIENTATION = [0, 1, 0, 0, 0, -1]


def make_dataset(pixels, photometric="MONOCHROME2", **attributes):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, photometric, min(12, pixels.itemsize * 8))
    dataset.update({"SOPClassUID": uid.CTImageStorage, "SeriesInstanceUID": "1.2.3", "PatientName": PATIENT})
    dataset.update(attributes)
    return dataset


def write_series(directory, positions=None, prefix="", **attributes):
    """Sagittal slices, whose names and instance numbers are not in the order of their positions."""
    directory.mkdir(exist_ok=True)
    positions = [(10 - 2.5 * index, -20, 30) for index in range(5)] if positions is None else positions
    defaults = {"PixelSpacing": [0.75, 0.5], "ImageOrientationPatient": ORIENTATION, "RescaleIntercept": -1024}
    for number, pixels, position in zip((3, 1, 4, 0, 2), STORED, positions, strict=False):
        fields = defaults | {"RescaleSlope": 1, "InstanceNumber": number, "ImagePositionPatient": list(position)}
        make_dataset(pixels, **fields | attributes).save_as(directory / f"{prefix}IM{number}", enforce_file_format=True)
    return directory


def test_series_has_the_pixels_and_physical_space_of_simpleitk(tmp_path):
    directory = write_series(tmp_path / PATIENT)
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    (directory / "notes.txt").write_text("text")
    image = open_image(directory)
    assert (image.axes, image.dtype, image.is_medical, len(image.companions)) == ("Z", np.int16, True, 5)
    np.testing.assert_array_equal(to_array(image), sitk.GetArrayFromImage(expected))
    assert image.volume_grid.to_physical([3, 7, 2]) == pytest.approx(expected.TransformIndexToPhysicalPoint((3, 7, 2)))
    assert PATIENT not in repr((image.name, image.metadata, image.grid, image.volume_grid))


def test_tilted_slices_are_at_their_stated_positions(tmp_path):
    positions = [(10 - 2.5 * index, -20, 30 + index) for index in range(5)]
    grid = open_image(write_series(tmp_path, positions)).volume_grid
    np.testing.assert_allclose(grid.to_physical([(0, 0, index) for index in range(5)]), positions)


@pytest.mark.parametrize(
    ("x_positions", "message"), [((0, 2, 4, 8, 10), r"not evenly spaced.*from 2 to 4 mm"), ((0, 2, 2), "duplicates")]
)
def test_irregular_series_is_refused(tmp_path, x_positions, message):
    with pytest.raises(DrmimeError, match=message):
        open_image(write_series(tmp_path, [(x, 0, 0) for x in x_positions]))


def test_repeated_positions_are_a_time_axis(tmp_path):
    write_series(tmp_path, prefix="a", AcquisitionNumber=2, RescaleSlope=0.5)
    image = open_image(write_series(tmp_path, prefix="b", AcquisitionNumber=1))
    assert (image.axes, image.dtype) == ("TZ", np.float32)
    np.testing.assert_array_equal(to_array(image), [STORED - 1024.0, STORED * 0.5 - 1024])


def test_one_of_several_series_must_be_selected(tmp_path):
    write_series(tmp_path, prefix="a", SeriesNumber=7, SeriesInstanceUID="1.2.4", RescaleIntercept=0)
    write_series(tmp_path, [(0, 0, 0), (1, 0, 0)], prefix="b", SeriesNumber=2)
    with pytest.raises(DrmimeError, match=r'\(0: 16 x 12 x 2, 1: 16 x 12 x 5\); choose one, as in `plane="I=0"`'):
        open_image(tmp_path)
    image, plane = open_image_at_plane(tmp_path, "fixed", "I=1")
    np.testing.assert_array_equal(to_array(image), STORED)
    assert plane is None and image.files == inspect_image(tmp_path).files


def test_enhanced_file_is_sorted_by_its_frames_positions(tmp_path):
    def make_groups(**sequences):
        groups = Dataset()
        for keyword, attributes in sequences.items():
            setattr(groups, keyword, [item := Dataset()])
            item.update(attributes)
        return groups

    shared = make_groups(
        PixelMeasuresSequence={"PixelSpacing": [0.75, 0.5]},
        PlaneOrientationSequence={"ImageOrientationPatient": ORIENTATION},
    )
    per_frame = [make_groups(PlanePositionSequence={"ImagePositionPatient": [3 * x, 0, 0]}) for x in range(5)]
    dataset = make_dataset(STORED, SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=per_frame)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    image = open_image(tmp_path / "a.dcm")
    np.testing.assert_array_equal(to_array(image), STORED[::-1])
    assert (image.volume_grid.spacing, image.volume_grid.origin) == ((0.5, 0.75, 3), (12, 0, 0))


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=16)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    ],
    ids=["jpeg", "jpeg-ls"],
)
def test_lossless_jpeg_is_decoded(tmp_path, syntax, encode, is_signed):
    pixels = STORED[0].astype(np.int16) - 2048 if is_signed else STORED[0]
    dataset = make_dataset(pixels, PixelData=encapsulate([bytes(encode(pixels.view(np.uint16)))]))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    np.testing.assert_array_equal(to_array(open_image(tmp_path / "a.dcm")), pixels, strict=True)


def test_colour_file_without_a_preamble_is_read(tmp_path):
    pixels = STORED[:3].transpose(1, 2, 0).astype(np.uint8)
    dataset = make_dataset(pixels, "RGB")
    del dataset.file_meta
    dataset.save_as(tmp_path / "a.dcm", implicit_vr=True)
    image = open_image(tmp_path / "a.dcm")
    assert (image.metadata.colour, image.grid.pixel_size) == ("rgb", None)
    np.testing.assert_array_equal(image.read(), pixels)


@pytest.mark.parametrize("length", [140, 300, 480, -10])
def test_truncated_slice_is_named(tmp_path, length):
    path = write_series(tmp_path) / "IM3"
    os.truncate(path, length % path.stat().st_size)
    with pytest.raises(DrmimeError, match=r"^[^\n]*IM3: is (truncated|damaged)[^\n]*$"):
        to_array(open_image(tmp_path))


@pytest.mark.parametrize("attributes", [{"Rows": 65535, "Columns": 65535}, {"NumberOfFrames": 2**31 - 1}])
def test_implausible_header_is_refused(tmp_path, attributes):
    make_dataset(STORED[0], **attributes).save_as(tmp_path / "a.dcm", enforce_file_format=True)
    with pytest.raises(DrmimeError, match="claims"):
        open_image(tmp_path / "a.dcm")


def test_snapshot_detects_a_changed_slice_but_not_a_new_subdirectory(tmp_path):
    image = open_image(write_series(tmp_path))
    (tmp_path / "result").mkdir()
    image.check_unchanged()
    os.truncate(tmp_path / "IM2", 200)
    with pytest.raises(DrmimeError, match="IM2: was modified"):
        image.check_unchanged()


def test_slide_is_stitched_from_its_frames(tmp_path):
    tiles = np.random.default_rng(0).integers(0, 255, (4, 16, 16, 3), np.uint8)
    shared = Dataset()
    shared.PixelMeasuresSequence = [Dataset()]
    shared.PixelMeasuresSequence[0].PixelSpacing = [0.0005, 0.0005]
    attributes = {"SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage, "DimensionOrganizationType": "TILED_FULL"}
    attributes |= {"ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], "SharedFunctionalGroupsSequence": [shared]}
    dataset = make_dataset(tiles, "RGB", TotalPixelMatrixColumns=32, TotalPixelMatrixRows=30, **attributes)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    image = open_image(tmp_path)
    np.testing.assert_array_equal(image.read(), np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])[:30])
    assert image.grid.pixel_size == pytest.approx((0.5, 0.5))
