"""An `Image` as a NIfTI file: its axes, grid and time step in NIfTI's terms."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from drmime.errors import DrmimeError
from drmime.geometry.grid import ImageGrid
from drmime.io.atomic import PathLike
from drmime.io.image import BLOCK, Image, iterate_blocks
from drmime.io.nifti import NIFTI_SUFFIXES, write_nifti

_SECONDS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


def is_nifti_path(path: PathLike) -> bool:
    return Path(path).name.lower().endswith(NIFTI_SUFFIXES)


def check_nifti_output(image: Image, path: PathLike) -> None:
    """Raise DrmimeError if NIfTI cannot represent `image`."""
    if not set(image.axes) <= set("CTZ"):
        problem = f"the axes {image.axes}"
    elif image.nodata is not None:
        problem = f"the nodata value {image.nodata}"
    elif image.metadata.palette is not None:
        problem = "a colour table"
    elif "Z" in image.axes and image.grid.has_physical_space and image.volume_grid is None:
        problem = "a pixel size without a distance between the slices"
    else:
        return
    raise DrmimeError(f"{path}: NIfTI cannot hold {problem}; write a .tif")


def write_nifti_image(image: Image, path: PathLike, verify: Callable[[], None]) -> None:
    """Write after `check_nifti_output` has passed. See `write_nifti` for `verify`."""
    channel_count, frame_count, depth = map(image.get_axis_length, "CTZ")
    is_rgb = (
        image.metadata.colour == "rgb" and image.dtype == np.uint8 and image.sample_count <= 4 and channel_count == 1
    )
    order = [image.axes.index(axis) for axis in "CTZ" if axis in image.axes]
    pages = np.arange(image.page_count).reshape(image.counts).transpose(order).reshape(channel_count, -1).tolist()

    def iterate_strips() -> Iterator[np.ndarray]:
        for channel_pages in pages:
            for samples in [slice(None)] if is_rgb else range(image.sample_count):
                for page in channel_pages:
                    for box in iterate_blocks(image.levels[0].box, image.size[0], BLOCK[1]):
                        yield image.read(box, page)[..., samples]

    steps = image.metadata.stack_steps
    write_nifti(
        path,
        image.volume_grid or (ImageGrid((*image.size, depth)) if "Z" in image.axes else image.grid),
        iterate_strips(),
        image.dtype,
        image.metadata.scaling,
        frame_count=frame_count,
        channel_count=channel_count * image.sample_count,
        is_rgb=is_rgb,
        frame_seconds=float(steps.get("TimeIncrement", 0)) * _SECONDS.get(steps.get("TimeIncrementUnit", "s"), 0),
        verify=verify,
    )
