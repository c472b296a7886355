"""OME-Zarr in and out, and arrays that are chunked or have named dimensions."""

import json
import os
from dataclasses import replace

import dask.array
import numpy as np
import pytest
import xarray
import yaozarrs
import zarr

from drmime.errors import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io.arrays import open_array, to_array
from drmime.io.atomic import check_output
from drmime.io.image import PixelMetadata
from drmime.io.opening import open_image, open_image_at_plane
from drmime.io.reduction import reduce_pixels
from drmime.io.writing import check_image_output, write_image
from drmime.preprocessing.inputs import check_inferred_axes, open_pair

PIXELS = np.random.default_rng(0).integers(0, 4096, (2, 4, 20, 600)).astype(np.uint16)


def write_store(path, version="0.5", pixels=PIXELS):
    """Axes c, z, y, x. Level 1 is reduced in the plane, and level 2 also along z."""
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    datasets = []
    for level, (z_step, step) in enumerate([(1, 1), (1, 2), (2, 4)]):
        group.create_array(str(level), data=pixels[:, ::z_step, ::step, ::step], chunks=(1, 3, 16, 256))
        scale = {"type": "scale", "scale": [1, 1000 * z_step, 250 * step, 125 * step]}
        translation = {"type": "translation", "translation": [0, 3000, 2000, 1000]}
        datasets.append({"path": str(level), "coordinateTransformations": [scale, translation]})
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "type": "space", "unit": "nanometer"} for n in "zyx")]
    multiscale = {"axes": axes, "datasets": datasets}
    multiscale["coordinateTransformations"] = [{"type": "scale", "scale": [1, 2, 2, 2]}]
    metadata = {"multiscales": [multiscale], "omero": {"channels": [{"label": "DAPI"}, {"label": "CD3"}]}}
    group.attrs.update({"ome": metadata | {"version": version}} if version == "0.5" else metadata)
    return path


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_store_is_read_with_its_metadata(tmp_path, version):
    image = open_image(write_store(tmp_path / "a.zarr", version))
    assert (image.axes, image.metadata.channel_names, image.grid.pyramid) == ("CZ", ("DAPI", "CD3"), ((300, 10),))
    assert (image.volume_grid.spacing, image.volume_grid.origin) == ((0.25, 0.5, 2), (2, 4, 6))
    np.testing.assert_array_equal(to_array(image), PIXELS)
    np.testing.assert_array_equal(image.levels[1].read(7, (5, 1, 290, 9))[..., 0], PIXELS[1, 3, 2:18:2, 10:580:2])
    assert set(image.companions) == set(filter(os.path.isfile, tmp_path.rglob("*")))


def test_fields_of_a_plate_are_scenes(tmp_path):
    root = zarr.open_group(tmp_path, mode="w", attributes={"ome": {"plate": {"wells": [{"path": "A/1"}]}}})
    root.create_group("A/1", attributes={"ome": {"well": {"images": [{"path": "0"}, {"path": "1"}]}}})
    for index in (0, 1):
        write_store(tmp_path / "A" / "1" / str(index), pixels=PIXELS[..., :8] + index)
    np.testing.assert_array_equal(to_array(open_image_at_plane(tmp_path, "fixed", "I=1")[0]), PIXELS[..., :8] + 1)


@pytest.mark.parametrize(("version", "name"), [("0.4", "0/0.0.0.0"), ("0.5", "0/c/0/0/0/0"), ("0.5", "0/zarr.json")])
def test_truncated_file_gives_one_line(tmp_path, version, name):
    path = write_store(tmp_path / "a.zarr", version, PIXELS[..., :200]) / name
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(DrmimeError, match=r"^[^\n]*a\.zarr: is damaged[^\n]*$"):
        to_array(open_image(tmp_path / "a.zarr"))


def test_implausible_shape_is_refused(tmp_path):
    path = write_store(tmp_path, pixels=PIXELS[..., :8]) / "0" / "zarr.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shape": [2, 4, 10**6, 10**6]}))
    with pytest.raises(DrmimeError, match="cannot contain the 1000000 x 1000000"):
        open_image(tmp_path)


@pytest.mark.parametrize("axes", ["ZCYX", "ZYXC", "YXC", "YX"])
def test_written_store_is_valid_and_reads_back(tmp_path, axes):
    lengths = {"Z": 2, "C": 3, "Y": 21, "X": 2101}
    pixels = np.random.default_rng(0).integers(0, 255, [lengths[axis] for axis in axes], np.uint8)
    image = replace(open_array(pixels, axes=axes), grid=ImageGrid((2101, 21), (0.25, 0.5)))
    if axes == "ZCYX":
        colours, steps = (0xFF00FF, -1, 255), {"PhysicalSizeZ": "2.0"}
        metadata = PixelMetadata(channel_names=("a", "", "c"), channel_colours=colours, stack_steps=steps)
        image = replace(image, metadata=metadata)
    write_image(image, tmp_path / "a.ome.zarr", threads=2)
    yaozarrs.validate_zarr_store(tmp_path / "a.ome.zarr")
    written = open_image(tmp_path / "a.ome.zarr")
    assert (written.grid.pixel_size, written.metadata.colour) == ((0.25, 0.5), image.metadata.colour)
    np.testing.assert_array_equal(to_array(written), pixels.swapaxes(0, 1) if axes == "ZCYX" else pixels)
    np.testing.assert_array_equal(written.levels[1].read(0, (0, 0, 1051, 11)), reduce_pixels(image.read(), 2))
    assert axes != "ZCYX" or written.metadata == image.metadata


def test_store_is_replaced_only_on_request_and_only_when_complete(tmp_path):
    path = write_store(tmp_path / "a.zarr", pixels=PIXELS[..., :8])
    with pytest.raises(DrmimeError, match="already exists"):
        check_output(path)
    for source in (path, path / "0"):
        with pytest.raises(DrmimeError, match="is an input"):
            check_output(path, overwrite=True, inputs=[source])

    def fail_verification():
        raise DrmimeError("changed")

    with pytest.raises(DrmimeError, match="changed"):
        write_image(open_array(PIXELS[0, 0]), path, verify=fail_verification)
    np.testing.assert_array_equal(to_array(open_image(path)), PIXELS[..., :8])
    write_image(open_array(PIXELS[0, 0]), path)
    np.testing.assert_array_equal(to_array(open_image(path)), PIXELS[0, 0])
    assert list(tmp_path.iterdir()) == [path] and not (path / "2").exists()


def test_output_that_would_lose_data_is_refused(tmp_path):
    (tmp_path / "other.zarr").mkdir()
    with pytest.raises(DrmimeError, match="is a directory"):
        check_output(tmp_path / "other.zarr", overwrite=True)
    with pytest.raises(DrmimeError, match="cannot hold the nodata value 7"):
        check_image_output(replace(open_array(PIXELS[0, 0]), metadata=PixelMetadata(nodata=7)), tmp_path / "a.zarr")


@pytest.mark.parametrize("library", ["dask", "zarr", "xarray"])
def test_chunked_array_is_not_loaded_whole(library):
    shape = (2, 1_000_000, 1_000_000)
    array = zarr.create_array({}, shape=shape, chunks=(1, 512, 512), dtype=np.uint16, fill_value=0)
    array[:, 500:520, 300:900] = PIXELS[:, 0]
    if library != "zarr":
        array = dask.array.from_array(array, chunks=(2, 20_000, 20_000), name=False)
    if library == "xarray":
        array = xarray.DataArray(array, dims=("c", "y", "x"))
    check_inferred_axes((array, array), None, (None, None))
    image = open_pair(array, array).fixed.image
    pages = [image.read((300, 500, 900, 520), page) for page in range(image.page_count)]
    np.testing.assert_array_equal(np.dstack(pages), PIXELS[:, 0].transpose(1, 2, 0))


@pytest.mark.parametrize("is_chunked", [False, True])
def test_xarray_names_give_axes_and_channels(is_chunked):
    array = xarray.DataArray(PIXELS.T, dims=("X", "Y", "time", "marker"), coords={"marker": ["CD3", "DAPI"]})
    array = array.chunk({"X": 250, "time": 3}) if is_chunked else array
    image = open_image(array)
    assert (image.axes, image.size, image.metadata.channel_names) == ("T", (600, 20), ("CD3", "DAPI"))
    np.testing.assert_array_equal(to_array(image), PIXELS.transpose(1, 2, 3, 0))
    assert open_pair(array[:, :, 0], array[:, :, 1]).fixed.channels == [1]
    with pytest.raises(DrmimeError, match="ambiguous; give `axes=`"):
        open_image(array.rename(time="round"))
