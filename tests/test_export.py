import json
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import tifffile
from known_transforms import make_transform, similarity, texture

from drmime import DrmimeError
from drmime.transforms.export import export_itk, export_matrix

ROTATION = similarity(15, 1.1, (9, 6), (60, 45))


def write_with_itk(path, pixels, dpi):
    image = sitk.GetImageFromArray(pixels)
    image.SetSpacing([25.4 / dpi, 50.8 / dpi])
    sitk.WriteImage(image, path)


def write_with_pillow(path, pixels, dpi):
    PIL.Image.fromarray(pixels).save(path, dpi=(dpi, dpi))


WRITERS = {
    "density.jpg": write_with_pillow,
    "density.png": write_with_pillow,
    "density.tif": write_with_pillow,
    "unitless.tif": lambda path, pixels, dpi: PIL.Image.fromarray(pixels).save(path, resolution=dpi),
    "plain.jpg": lambda path, pixels, dpi: PIL.Image.fromarray(pixels).save(path),
    "plain.tif": lambda path, pixels, dpi: tifffile.imwrite(path, pixels),
    "metric.tif": lambda path, pixels, dpi: tifffile.imwrite(path, pixels, resolution=(dpi, 2e4), resolutionunit=3),
    "imagej.tif": lambda path, pixels, dpi: tifffile.imwrite(
        path, pixels, imagej=True, resolution=(dpi, dpi), metadata={"unit": "um"}
    ),
    "micrometer.tif": lambda path, pixels, dpi: tifffile.imwrite(
        path, pixels, imagej=True, resolution=(dpi, dpi), metadata={"unit": "micrometer", "yunit": "nm"}
    ),
    "micromanager.tif": lambda path, pixels, dpi: tifffile.imwrite(
        path, pixels, imagej=True, resolution=(dpi * 20, dpi * 20), resolutionunit=3, metadata={"unit": "um"}
    ),
    "sized.ome.tif": lambda path, pixels, dpi: tifffile.imwrite(path, pixels, metadata={"PhysicalSizeX": 1 / dpi}),
    "itk.png": write_with_itk,
    "itk.jpg": write_with_itk,
}


def read_itk(path):
    return sitk.DisplacementFieldTransform(sitk.ReadImage(path)) if path.suffix == ".mha" else sitk.ReadTransform(path)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("export", "bend"), [("map.tfm", 0), ("map.mha", 2)])
def test_simpleitk_reproduces_the_map_and_the_warp(tmp_path, name, export, bend):
    paths = tmp_path / f"fixed_{name}", tmp_path / f"moving_{name}"
    WRITERS[name](paths[0], texture((90, 120)), 72)
    WRITERS[name](paths[1], texture((110, 140)), 300)
    transform = make_transform(*paths, ROTATION, bend)
    export_itk(transform, tmp_path / export)
    fixed, moving, itk_transform = sitk.ReadImage(paths[0]), sitk.ReadImage(paths[1]), read_itk(tmp_path / export)
    points = np.random.default_rng(0).uniform(0, (119, 89), (100, 2))
    physical = (
        itk_transform.TransformPoint(fixed.TransformContinuousIndexToPhysicalPoint(xy)) for xy in points.tolist()
    )
    actual = [moving.TransformPhysicalPointToContinuousIndex(point) for point in physical]
    assert np.abs(actual - transform.to_moving(points)).max() < 0.1
    resampled = sitk.GetArrayFromImage(
        sitk.Resample(moving, fixed, itk_transform, sitk.sitkLinear, 0, sitk.sitkFloat32)
    )
    assert np.quantile(np.abs(resampled - transform.warp(paths[1], fill=0)), 0.99) < 1.5


def test_slide_gets_a_coarser_field(tmp_path):
    transform = make_transform((20_000, 15_000), (20_000, 15_000), ROTATION, bend=4)
    export_itk(transform, tmp_path / "map.mha")
    assert (tmp_path / "map.mha").stat().st_size < 20e6
    points = np.vstack([np.random.default_rng(0).uniform(0, (19_999, 14_999), (2000, 2)), (19_999, 14_999)])
    itk_transform = read_itk(tmp_path / "map.mha")
    assert (
        np.abs([itk_transform.TransformPoint(xy) for xy in points.tolist()] - transform.to_moving(points)).max() < 0.1
    )


@pytest.mark.parametrize(("matrix", "bend"), [(ROTATION, 1), ([[1, 0, 0], [0, 1, 0], [1e-4, 0, 1]], 0)])
def test_tfm_never_drops_part_of_the_map(tmp_path, matrix, bend):
    with pytest.raises(DrmimeError, match=r"\.mha"):
        export_itk(make_transform((120, 90), (120, 90), matrix, bend), tmp_path / "map.tfm")


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("m.txt", np.loadtxt),
        ("m.csv", lambda path: np.loadtxt(path, delimiter=",")),
        ("m.json", lambda path: np.array(json.loads(path.read_text()))),
        ("m.npy", np.load),
    ],
)
def test_matrix_in_each_direction_and_order(tmp_path, name, read):
    transform = make_transform((120, 90), (120, 90), ROTATION)
    (x, y), path = transform.to_moving([10, 20]), tmp_path / name
    export_matrix(transform, path, "fixed")
    np.testing.assert_allclose(read(path) @ (10, 20, 1), (x, y, 1))
    export_matrix(transform, path)
    np.testing.assert_allclose(read(path) @ (x, y, 1), (10, 20, 1))
    export_matrix(transform, path, rows_first=True)
    np.testing.assert_allclose(read(path) @ (y, x, 1), (20, 10, 1))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("moving_name", ["moving.tif", "moving.jpg"])
@pytest.mark.parametrize(("export", "bend"), [("map.tfm", 0), ("map.mha", 2)])
def test_simpleitk_reproduces_the_warp_with_orientation_tags(tmp_path, orientation, moving_name, export, bend):
    paths = tmp_path / "fixed.tif", tmp_path / moving_name
    for path, shape, tag in zip(paths, ((90, 120), (110, 140)), (orientation, 10 - orientation), strict=True):
        exif = PIL.Image.Exif()
        exif[274] = tag
        # JPEG decoders interpolate subsampled chroma differently.
        PIL.Image.fromarray(texture((*shape, 3))).save(path, exif=exif, dpi=(72, 72), subsampling=0)
    transform = make_transform(*paths, ROTATION, bend)
    export_itk(transform, tmp_path / export)
    grids = {side: replace(getattr(transform, side), itk_applies_orientation=None) for side in ("fixed", "moving")}
    older, older_path = replace(transform, **grids), tmp_path / f"older_{export}"
    if orientation != 5:
        with pytest.raises(DrmimeError, match="`tiff_sides=`"):
            export_itk(older, older_path)
    export_itk(older, older_path, tiff_sides=["fixed", "moving"][: 1 + moving_name.endswith("tif")])
    assert older_path.read_bytes() == (tmp_path / export).read_bytes()
    transform.warp_file(paths[1], tmp_path / "warped.tif", fill=0)
    fixed, moving, warped = (
        sitk.VectorIndexSelectionCast(sitk.ReadImage(path), 0, sitk.sitkFloat32)
        for path in (*paths, tmp_path / "warped.tif")
    )
    resampled = sitk.Resample(moving, fixed, read_itk(tmp_path / export), sitk.sitkLinear)
    assert np.quantile(np.abs(sitk.GetArrayFromImage(resampled) - sitk.GetArrayFromImage(warped)), 0.99) < 1.5
