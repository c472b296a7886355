"""The part of OME-XML that describes pixels, read and written. The rest may identify a patient and is omitted."""

import logging
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import OmeXml, OmeXmlError, TiffFile, TiffPageSeries, tiffcomment

from drmime.errors import DrmimeError
from drmime.io.image import MAX_PAGES, Image, PixelMetadata, translate_decoder_errors, validate_lengths

MICROMETRES = {
    **dict.fromkeys(("µm", "\u03bcm", "um", "micron", "microns"), 1.0),
    **{"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6},
}

_STACK_STEPS = ("PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement", "TimeIncrementUnit")
_OME_AXES = "TZCAPRHEQ"
_MODULO_AXES = "QRAPHE"
_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_ome(xml: str, path: Path) -> None:
    """Refuse plane counts over MAX_PAGES before tifffile allocates a list of the planes."""
    root = ElementTree.fromstring(xml)
    plane_count = sum(
        math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT") for pixels in _find_pixels_elements(root)
    )
    max_plane_count = max((int(data.get("PlaneCount", 0)) for data in root.iterfind(".//{*}TiffData")), default=0)
    if max(plane_count, max_plane_count) > MAX_PAGES:
        raise DrmimeError(f"{path}: claims {max(plane_count, max_plane_count):,} planes; the limit is {MAX_PAGES:,}")


def read_external_xml(xml: str, path: Path) -> tuple[str, Path] | None:
    """Return the OME-XML that the `BinaryOnly` element of `xml` refers to, and its file; None without one."""
    if "BinaryOnly" not in xml:
        return None
    root = ElementTree.fromstring(xml)
    if (reference := root.find("{*}BinaryOnly")) is None:
        return None
    # Only the image's own directory is searched, so a header cannot name an arbitrary file.
    metadata_path = path.parent / PureWindowsPath(reference.get("MetadataFile", "")).name
    if not metadata_path.is_file():
        message = "Warning: %s: its metadata file %r is missing, so it has no axes, channel names or OME pixel size."
        logging.getLogger("drmime").warning(message, path.name, reference.get("MetadataFile"))
        return None
    with translate_decoder_errors(metadata_path):
        is_xml = metadata_path.suffix.lower() in (".ome", ".xml")
        external = ElementTree.fromstring(metadata_path.read_bytes() if is_xml else tiffcomment(metadata_path) or "")
    uuids = {element.text for element in external.iterfind(".//{*}TiffData/{*}UUID")}
    if (uuid := root.get("UUID")) is not None:
        if uuids and uuid not in uuids:
            raise DrmimeError(f"{path}: its metadata file {metadata_path.name} describes a different data set")
        # tifffile identifies the open file by the document's UUID.
        external.set("UUID", uuid)
    return ElementTree.tostring(external, "unicode"), metadata_path


def match_pixels(tiff: TiffFile) -> dict[int, Element]:
    """The Pixels element of each series of `tiff`, by the series' `id`."""
    if not tiff.ome_metadata:
        return {}
    elements: dict[tuple[int, ...], list[Element]] = {}
    for pixels in _find_pixels_elements(ElementTree.fromstring(tiff.ome_metadata)):
        elements.setdefault(tuple(int(pixels.get(f"Size{axis}", 0)) for axis in "XY"), []).append(pixels)
    groups: dict[tuple[int, ...], list[TiffPageSeries]] = {}
    for series in tiff.series:
        groups.setdefault((series.keyframe.imagewidth, series.keyframe.imagelength), []).append(series)
    matched: dict[int, Element] = {}
    for size, group in groups.items():
        candidates = elements.get(size, [])
        if len(candidates) == len(group):
            matched |= dict(zip(map(id, group), candidates, strict=True))
            continue
        # tifffile omits images whose files are missing, and merges Micro-Manager's positions into one series.
        for series in group:
            scores = [_score_tiff_data(pixels, series) for pixels in candidates]
            if scores:
                matched[id(series)] = candidates[scores.index(max(scores))]
    return matched


def _score_tiff_data(pixels: Element, series: TiffPageSeries) -> tuple[bool, bool]:
    """Whether the first TiffData element of `pixels` names the file and the IFD of the series' key frame."""
    data, uuid = pixels.find("{*}TiffData"), pixels.find("{*}TiffData/{*}UUID")
    in_file = uuid is None or uuid.get("FileName") == series.keyframe.parent.filename
    return data is not None and in_file, data is not None and int(data.get("IFD", 0)) == series.keyframe.index


def read_pixel_size(pixels: Element) -> tuple[float, float] | None:
    x, y = (
        float(pixels.get(f"PhysicalSize{axis}") or 0) * MICROMETRES.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return validate_lengths(x, y or x)


def add_volume_grid(image: Image, default_z_step: float | None = None) -> Image:
    """Set `volume_grid` of a Z stack from its pixel size and OME's Z step, or else `default_z_step` micrometres."""
    steps, depth, z_step = image.metadata.stack_steps, image.get_axis_length("Z"), default_z_step or 0.0
    with suppress(KeyError, ValueError):
        z_step = abs(float(steps["PhysicalSizeZ"])) * MICROMETRES.get(steps.get("PhysicalSizeZUnit", "µm"), 0)
    if depth == 1 or image.grid.pixel_size is None or not 0 < z_step < math.inf:
        return image
    grid = replace(image.grid, size=(*image.size, depth), pyramid=(), geotiff_tags=())
    return replace(image, volume_grid=grid.with_physical_space((*image.grid.pixel_size, z_step), unit="um"))


def apply_ome_axes(image: Image, pixels: Element) -> Image:
    """Name the pages' axes by `pixels`, if the counts agree.

    tifffile ignores OME-XML without TiffData elements, as libvips pipelines write it; Bio-Formats reads the pages in
    the stated order.
    """
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"}
    sizes["C"] //= image.sample_count
    counts = {axis: sizes[axis] for axis in pixels.get("DimensionOrder", "")[::-1] if sizes.get(axis, 1) > 1}
    if math.prod(counts.values()) != image.page_count:
        return image
    return replace(image, axes="".join(counts), counts=tuple(counts.values()))


def read_channels(metadata: PixelMetadata, pixels: Element) -> PixelMetadata:
    channels = pixels.findall("{*}Channel")
    colours = [channel.get("Color", "") for channel in channels]
    return replace(
        metadata,
        channel_names=tuple(channel.get("Name", "") for channel in channels),
        channel_colours=tuple(int(colour) if re.fullmatch(r"-?\d+", colour) else None for colour in colours),
        stack_steps={key: pixels.attrib[key] for key in _STACK_STEPS if key in pixels.attrib},
    )


def pack_colour(red: int, green: int, blue: int) -> int:
    return int.from_bytes(bytes((red, green, blue, 255)), signed=True)


def build_xml(image: Image) -> bytes | None:
    """The OME-XML of `image` in UTF-8, or None if OME cannot describe its data type or axes.

    Bio-Formats discards a description that has numeric character references, so none is written.
    """
    axes = ""
    for axis in image.axes:
        if axis not in _OME_AXES or axis in axes:
            axis = next((unused for unused in _MODULO_AXES if unused not in axes + image.axes.replace("Q", "")), "Q")
        axes += axis
    names, colours = dict(enumerate(image.metadata.channel_names)), dict(enumerate(image.metadata.channel_colours))
    channels = [
        {"Name": _INVALID_XML_CHARACTER.sub("\ufffd", names.get(index, "")) or None, "Color": colours.get(index)}
        for index in range(image.get_axis_length("C"))
    ]
    steps = dict(zip(("PhysicalSizeX", "PhysicalSizeY"), image.grid.pixel_size or (), strict=False))
    (width, height), has_samples = image.size, image.sample_count > 1
    document = OmeXml(Creator="drmime", UUID="")
    try:
        document.addimage(
            image.dtype,
            (*image.counts, height, width, *(image.sample_count,) * has_samples),
            (image.page_count, 1, 1, height, width, image.sample_count),
            axes=axes + "YX" + "S" * has_samples,
            Channel=channels,
            **steps,
            **image.metadata.stack_steps,
        )
    except OmeXmlError:
        return None
    # The UUID is optional. tifffile's default contains the host's MAC address and makes output irreproducible.
    return document.tostring(declaration=True).replace(' UUID="urn:uuid:"', "", 1).encode()


def _find_pixels_elements(root: Element) -> list[Element]:
    return root.findall("{*}Image/{*}Pixels")
