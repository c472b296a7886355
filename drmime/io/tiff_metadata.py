"""Pixel size, channels and colour, as each TIFF dialect stores them."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TIFF, TiffFile, TiffPage, TiffPageSeries

from drmime.geometry.grid import ImageGrid
from drmime.io import geotiff, imagej, ome
from drmime.io.image import Colour, PixelMetadata, Size, infer_pixel_size, validate_lengths, validate_orientation

_MILLIMETRES: dict[int, float] = {RESUNIT.INCH: 25.4, RESUNIT.CENTIMETER: 10.0}
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_SLIDE_KINDS = (
    "svs",
    "philips",
    "bif",
    "ndpi",
    "scn",
    "qpi",
    "avs",
    "huron",
    "indica",
    "mikroscan",
    "motic",
    "trestle",
)
"""The kinds of series whose pixel size tifffile reads from the vendor's metadata."""
_COLOURS: dict[int, Colour] = {
    PHOTOMETRIC.MINISWHITE: "miniswhite",
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.PALETTE: "palette",
    PHOTOMETRIC.SEPARATED: "separated",
    PHOTOMETRIC.YCBCR: "ycbcr",
    PHOTOMETRIC.CIELAB: "cielab",
}


def read_grid(tiff: TiffFile, series: TiffPageSeries, size: Size, pixels: ElementTree.Element | None) -> ImageGrid:
    """`pixels` is the OME-XML element of `series`, if it has one."""
    page = series.keyframe
    spacing = _compute_pixel_lengths(page, _MILLIMETRES.get(page.resolutionunit))
    declared_size = None
    if pixels is not None:
        declared_size = ome.read_pixel_size(pixels)
    elif series.kind in _SLIDE_KINDS and series.mpp:
        # tifffile divides the image's extent by its size, which leaves a rounding error.
        declared_size = validate_lengths(*(round(length, 12) for length in series.mpp))
    elif match := re.search(r"\|MPP *= *(\d*\.?\d+)", page.description):
        # An image exported from an Aperio slide keeps the description without the slide's layout.
        declared_size = validate_lengths(float(match[1]), float(match[1]))
    elif tiff.imagej_metadata and page.resolutionunit != RESUNIT.CENTIMETER:
        # Micro-Manager's resolution is per centimetre, whatever unit its ImageJ description names.
        x, y = (
            _compute_pixel_lengths(page, imagej.get_unit_length(tiff.imagej_metadata, key)) for key in ("unit", "yunit")
        )
        declared_size = x and y and (x[0], y[1])
    pixel_size = declared_size or infer_pixel_size(spacing)
    # In TIFF the default unit is the inch; ITK treats a missing unit as none.
    spacing = spacing if "ResolutionUnit" in page.tags else None
    orientation = validate_orientation(page.tags.valueof("Orientation"))
    return ImageGrid(
        size,
        pixel_size,
        spacing,
        orientation,
        geotiff_tags=geotiff.read_geotiff_tags(page),
        itk_applies_orientation=True,
    )


def read_pixel_metadata(
    tiff: TiffFile, series: TiffPageSeries, channel_count: int, sample_count: int, pixels: ElementTree.Element | None
) -> PixelMetadata:
    """`pixels` is the OME-XML element of `series`, if it has one."""
    page = series.keyframe
    colour = _COLOURS.get(page.photometric, "minisblack")
    if colour == "ycbcr" and page.compression in TIFF.IMAGE_COMPRESSIONS:
        colour = "rgb"  # Image codecs convert it as they decode.
    # A writer may infer RGBA from the shape; an explicit channel axis overrides that.
    is_rgba_inferred = "S" not in series.axes and page.samplesperpixel > 1 and sample_count != 3
    if is_rgba_inferred or (colour == "palette" and (page.colormap is None or sample_count > 1)):
        colour = "minisblack"
    pixel_metadata = PixelMetadata(
        colour, icc_profile=page.iccprofile, lossy=page.compression in _JPEG, nodata=geotiff.read_nodata(page)
    )
    if colour == "palette":
        pixel_metadata = replace(pixel_metadata, palette=_convert_colormap(np.asarray(page.colormap)))
    for sample, kind in enumerate(() if is_rgba_inferred else page.extrasamples, sample_count - len(page.extrasamples)):
        if kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA) and sample > 0 and pixel_metadata.alpha is None:
            pixel_metadata = replace(pixel_metadata, alpha=sample, premultiplied=kind == EXTRASAMPLE.ASSOCALPHA)
    if pixels is not None and (series.kind in ("ome", "mmstack") or (series.kind == "generic" and channel_count > 1)):
        return ome.read_channels(pixel_metadata, pixels)
    if tiff.imagej_metadata:
        return imagej.read_channels(pixel_metadata, tiff.imagej_metadata, channel_count, page.colormap)
    if tiff.is_qpi and channel_count > 1:
        return replace(pixel_metadata, channel_names=tuple(_read_qptiff_name(page.aspage()) for page in series if page))
    channel_entry = (tiff.shaped_metadata or [{}])[0].get("Channel")
    if isinstance(channel_entry, dict) and isinstance(channel_entry.get("Name"), list):
        return replace(pixel_metadata, channel_names=tuple(map(str, channel_entry["Name"])))
    return pixel_metadata


def _compute_pixel_lengths(page: TiffPage, unit: float | None) -> tuple[float, float] | None:
    """The length of a pixel, for resolution tags that count pixels in a length of `unit`."""
    x, y = page.tags.valueof("XResolution"), page.tags.valueof("YResolution")
    if not (unit and isinstance(x, tuple) and isinstance(y, tuple) and x[0] and y[0]):
        return None
    return validate_lengths(unit * x[1] / x[0], unit * y[1] / y[0])


def _convert_colormap(colormap: np.ndarray) -> np.ndarray:
    # Some programs store 8-bit colours in the 16-bit table.
    return (colormap.T * (257 if colormap.max() < 256 else 1)).astype(np.uint16)


def _read_qptiff_name(page: TiffPage) -> str:
    description = ElementTree.fromstring(page.description)
    return (description.findtext("Biomarker") or "").strip() or description.findtext("Name") or ""
