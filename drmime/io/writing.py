"""Write an image in the format of its file suffix; only JPEG is lossy."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike, atomic_path, check_space
from drmime.io.image import Image, Size, is_large
from drmime.io.nifti_writing import check_nifti_output, is_nifti_path, write_nifti_image
from drmime.io.scaling import apply_scaling

JPEG_QUALITY = 95
MAX_JPEG_SIDE = 65_500

_TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_PNG_SAMPLES = {"minisblack": (1, 2), "rgb": (3, 4), "palette": (1,)}
_HEADER_BYTES = 1 << 16
# A pyramid adds a third, and so do the scratch files of its levels.
_PYRAMID_SPACE_FACTOR = 5 / 3


def write_image(
    image: Image,
    path: PathLike,
    *,
    jpeg: bool = False,
    labels: bool = False,
    threads: int = 1,
    pyramid: bool = False,
    verify: Callable[[], None] = lambda: None,
) -> None:
    """Write after `check_image_output` has passed. `jpeg` is for a TIFF's tiles; `labels` keeps its levels unblended.

    `pyramid` writes a TIFF as a tiled pyramid even if it is not large.
    `verify` is called once the pixels are written; if it raises, `path` is left as it was.
    """
    if is_nifti_path(path):
        write_nifti_image(image, path, verify)
        return
    image, labels = apply_scaling(image), labels or image.nodata is not None
    suffix = Path(path).suffix.lower()
    with atomic_path(path) as temporary:
        if suffix in _TIFF_SUFFIXES:
            from drmime.io.tiff_writing import write_tiff

            as_ome = Path(path).stem.lower().endswith(".ome")
            write_tiff(image, temporary, as_ome, JPEG_QUALITY if jpeg else None, labels, threads, pyramid)
        elif suffix == ".zarr":
            from drmime.io.ome_zarr_writing import write_ome_zarr

            write_ome_zarr(image, temporary, labels=labels, thread_count=threads)
        else:
            _write_png_or_jpeg(image, temporary, "PNG" if suffix == ".png" else "JPEG")
        verify()


def check_image_output(image: Image, path: PathLike, *, jpeg: bool = False, labels: bool = False) -> None:
    """Refuse a format that cannot represent `image`, or a file system without enough free space."""
    is_nifti, suffix, colour = is_nifti_path(path), Path(path).suffix.lower(), image.metadata.colour
    if is_nifti:
        check_nifti_output(image, path)
    else:
        image = apply_scaling(image)
    description = (
        f"{image.page_count} page(s) of {image.sample_count} x {image.dtype} ({'labels' if labels else colour})"
    )
    if not is_nifti and suffix not in (*_TIFF_SUFFIXES, *_JPEG_SUFFIXES, ".png", ".zarr"):
        raise DrmimeError(
            f"{path}: the name must end in .tif, .ome.tif, .png or .jpg, or in .ome.zarr, .nii or .nii.gz"
        )
    if suffix == ".zarr":
        _check_ome_zarr_output(image, path, jpeg=jpeg)
    if image.nodata is not None:
        # A PNG has one transparent value, and only without alpha; Pillow cannot write it for 16-bit colour.
        fits_png = image.sample_count == 1 or (image.sample_count == 3 and image.dtype == np.uint8)
        if jpeg or suffix in _JPEG_SUFFIXES or (suffix == ".png" and not fits_png):
            raise DrmimeError(f"{path}: this format cannot keep the nodata value {image.nodata}; write a lossless .tif")
    if suffix in _JPEG_SUFFIXES or jpeg:
        is_jpeg_type = image.dtype == np.uint8 and (colour, image.sample_count) in (("minisblack", 1), ("rgb", 3))
        fits_container = suffix in _TIFF_SUFFIXES or (image.page_count == 1 and max(image.size) <= MAX_JPEG_SIDE)
        if labels or is_nifti or suffix == ".png" or not (is_jpeg_type and fits_container):
            advice = "omit `jpeg=`" if jpeg and suffix not in _JPEG_SUFFIXES else "write a lossless .tif"
            raise DrmimeError(f"{path}: JPEG cannot hold {description} here; {advice}")
    if image.dtype == bool and image.sample_count > 1:
        raise DrmimeError(f"{path}: cannot hold {description}; convert the booleans to uint8 for a .tif")
    if suffix == ".png":
        types = ("uint8",) if colour == "palette" else ("uint8", "uint16", *("bool",) * (image.sample_count == 1))
        has_valid_alpha = image.sample_count % 2 == 1 or (
            image.metadata.alpha is not None and not image.metadata.premultiplied
        )
        if not (
            image.page_count == 1
            and image.dtype in types
            and has_valid_alpha
            and image.sample_count in _PNG_SAMPLES.get(colour, ())
        ):
            raise DrmimeError(f"{path}: PNG cannot hold {description}; write a .tif")
    required_bytes = estimate_output_bytes(image, image.size)
    check_space(path, max(required_bytes, image.nbytes * 4 // 3) if suffix == ".zarr" else required_bytes)


def _check_ome_zarr_output(image: Image, path: PathLike, *, jpeg: bool) -> None:
    problems = {
        "JPEG compression": jpeg,
        f"the axes {image.axes}": not set(image.axes) <= set("TCZ"),
        f"{image.metadata.colour} colour": image.metadata.colour not in ("minisblack", "rgb"),
        "alpha": image.metadata.alpha is not None,
        f"the nodata value {image.nodata}": image.nodata is not None,
    }
    for problem, is_present in problems.items():
        if is_present:
            raise DrmimeError(f"{path}: OME-Zarr cannot hold {problem}; write a .tif")


def estimate_output_bytes(image: Image, size: Size) -> int:
    """Return an upper bound on the disk space for writing `image`, warped to `size`."""
    space_factor = _PYRAMID_SPACE_FACTOR if is_large(size, image.pixel_bytes) else 1
    return int(image.page_count * math.prod(size) * image.pixel_bytes * space_factor) + _HEADER_BYTES


def _write_png_or_jpeg(image: Image, path: Path, format_name: str) -> None:
    import PIL.Image
    from PIL.ExifTags import Base

    pixels, metadata, grid = np.ascontiguousarray(image.read()), image.metadata, image.grid
    if image.dtype == np.uint16 and image.sample_count > 1:
        # Pillow has no 16-bit colour.
        from imagecodecs import png_encode

        path.write_bytes(png_encode(pixels))
        return
    pillow_image = PIL.Image.fromarray(pixels[..., 0] if image.sample_count == 1 else pixels)
    if metadata.palette is not None:
        pillow_image.putpalette((metadata.palette >> 8).astype(np.uint8).tobytes())
    options: dict[str, object] = (
        {"compress_level": 1} if format_name == "PNG" else {"quality": JPEG_QUALITY, "subsampling": 0}
    )
    if image.nodata is not None:
        value = int(image.nodata.item())
        options["transparency"] = value if image.sample_count == 1 else (value,) * image.sample_count
    if grid.orientation != 1:
        options["exif"] = exif = PIL.Image.Exif()
        exif[Base.Orientation] = grid.orientation
    # JPEG stores dots per inch in 16 bits, PNG dots per metre in 31.
    if grid.dots_per_inch and max(grid.dots_per_inch) < (2**31 * 0.0254 if format_name == "PNG" else 2**16):
        options["dpi"] = grid.dots_per_inch
    pillow_image.save(path, format_name, icc_profile=metadata.icc_profile, **options)
