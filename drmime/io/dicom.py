"""DICOM files and series, through pydicom. Only the attributes that describe pixels and their position are read."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import apply_color_lut, pixel_array

from drmime.errors import DrmimeError
from drmime.geometry.box import Box
from drmime.geometry.grid import ImageGrid
from drmime.io.cache import BoundedCache
from drmime.io.dicom_codecs import register_plugin
from drmime.io.image import (
    Colour,
    Image,
    Level,
    PixelMetadata,
    Size,
    check_header_shape,
    fits_compressed,
    get_box_slices,
    translate_decoder_errors,
    validate_lengths,
)
from drmime.io.medical import set_patient_space
from drmime.io.reduction import convert_pixels
from drmime.io.scenes import Scene

# pydicom's warnings quote attribute values, which may identify the patient.
warnings.filterwarnings("ignore", module="pydicom")
register_plugin()

SERIES_NAME = "DICOM series"
"""Reports show this instead of the directory's name, which is often the patient's."""

_CACHE_BYTES = 256 << 20
_COSINE_TOLERANCE = 1e-3
_SAME_POSITION_MM = 1e-3
_MAX_POSITION_ERROR = 0.1
"""In slice steps. Positions are stored with few digits; a missing slice displaces another by a third or more."""
_ORDER_KEYWORDS = ("TemporalPositionIdentifier", "AcquisitionNumber", "InstanceNumber")


@dataclass(frozen=True)
class _Layout:
    """What the frames of one image share."""

    series_number: int
    series_uid: str
    size: Size
    colour: Colour
    spacing: tuple[float, float] | None
    """Millimetres along x and y."""
    is_slide: bool


@dataclass(frozen=True)
class _Frame:
    path: Path
    index: int | None
    """None in a file of one frame."""
    layout: _Layout
    orientation: tuple[float, ...]
    """The directions of a row and of a column; empty if the file does not state them."""
    position: tuple[float, ...]
    slope: float
    intercept: float
    dtype: np.dtype
    """Represents the rescaled values."""
    order: tuple[float, ...]
    is_timed: bool


def list_file_scenes(path: Path) -> list[Scene]:
    return _list_scenes(path, [path])


def list_directory_scenes(directory: Path) -> list[Scene]:
    """A scene for each series. Subdirectories and files of other formats are ignored."""
    files = _list_dicom_files(directory)
    if not files:
        raise DrmimeError(f"{directory}: is a directory, but not an OME-Zarr image, and has no DICOM files")
    return _list_scenes(directory, files)


def _list_dicom_files(directory: Path) -> list[Path]:
    def is_dicom(path: Path) -> bool:
        with translate_decoder_errors(path), open(path, "rb") as file:
            return path.suffix.lower() in (".dcm", ".dicom") or file.read(132)[128:] == b"DICM"

    return [path for path in sorted(directory.iterdir()) if path.name[0] != "." and path.is_file() and is_dicom(path)]


def _list_scenes(path: Path, files: list[Path]) -> list[Scene]:
    groups: dict[_Layout, list[list[_Frame]]] = {}
    for file in files:
        with translate_decoder_errors(file):
            try:
                frames = _read_frames(file)
            except (DrmimeError, OSError):
                raise
            except Exception:  # pydicom's message may quote an attribute's value.
                raise DrmimeError(f"{file}: is truncated or damaged: its DICOM header cannot be parsed") from None
        for frame in frames:
            # A series may also contain localizers, in other orientations.
            stacks = groups.setdefault(frame.layout, [])
            if stack := next((stack for stack in stacks if _are_parallel(stack[0], frame)), None):
                stack.append(frame)
            else:
                stacks.append([frame])
    layouts = sorted(groups, key=lambda layout: (layout.series_number, layout.series_uid))
    return [
        Scene((*layout.size, len(stack)), partial(_open_scene, path, files, stack))
        for layout in layouts
        for stack in groups[layout]
    ]


def _are_parallel(first: _Frame, second: _Frame) -> bool:
    return len(first.orientation) == len(second.orientation) and all(
        abs(a - b) < _COSINE_TOLERANCE for a, b in zip(first.orientation, second.orientation, strict=True)
    )


def _read_frames(path: Path) -> list[_Frame]:
    dataset = dcmread(path, stop_before_pixels=True, force=True)
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    if "Rows" not in dataset or "Columns" not in dataset or "BitsAllocated" not in dataset:
        if sop_class and "Image" not in sop_class.name and "TransferSyntaxUID" in dataset.file_meta:
            return []  # A report, a structure set or a DICOMDIR.
        raise DrmimeError(f"{path}: is truncated or not DICOM: its header states no image size")
    size, frame_count = (dataset.Columns, dataset.Rows), int(dataset.get("NumberOfFrames") or 1)
    series_number, series_uid = int(dataset.get("SeriesNumber") or 0), str(dataset.get("SeriesInstanceUID", ""))
    if sop_class == uid.VLWholeSlideMicroscopyImageStorage:  # OpenSlide finds the series' levels from any file.
        layout = _Layout(series_number, series_uid, (0, 0), "rgb", None, is_slide=True)
        return [_Frame(path, None, layout, (), (), 1, 0, np.dtype(np.uint8), (), is_timed=False)]
    syntax, file_size = dataset.file_meta.get("TransferSyntaxUID"), path.stat().st_size
    is_plausible = frame_count < file_size
    decoded_bytes = frame_count * size[0] * size[1] * dataset.BitsAllocated // 8
    if syntax and (syntax.is_compressed or syntax.is_deflated):
        is_plausible &= fits_compressed(decoded_bytes, file_size)
    else:
        is_plausible &= decoded_bytes <= file_size
    check_header_shape(path, size, [frame_count], is_plausible=is_plausible)
    photometric = dataset.get("PhotometricInterpretation", "MONOCHROME2")
    colours: dict[str, Colour] = {"MONOCHROME1": "miniswhite", "MONOCHROME2": "minisblack"}

    def create_frame(index: int) -> _Frame:
        get_value = partial(_get_frame_value, dataset, index)
        spacing = get_value("PixelMeasuresSequence", "PixelSpacing") or dataset.get("ImagerPixelSpacing")
        spacing = validate_lengths(spacing[1], spacing[0]) if spacing else None
        orientation = get_value("PlaneOrientationSequence", "ImageOrientationPatient") or ()
        position = np.array(get_value("PlanePositionSequence", "ImagePositionPatient") or (), float)
        if frame_count > 1 and "PerFrameFunctionalGroupsSequence" not in dataset:
            # The position is the first frame's. A dose grid states the others' distances from it.
            offsets = dataset.get("GridFrameOffsetVector")
            normal = np.cross(orientation[:3], orientation[3:]) if orientation else None
            has_offsets = offsets and normal is not None and position.size
            position = position + (offsets[index] - offsets[0]) * normal if has_offsets else np.empty(0)
        slope = get_value("PixelValueTransformationSequence", "RescaleSlope") or dataset.get("DoseGridScaling") or 1
        intercept = get_value("PixelValueTransformationSequence", "RescaleIntercept") or 0
        return _Frame(
            path,
            index if frame_count > 1 else None,
            _Layout(series_number, series_uid, size, colours.get(photometric, "rgb"), spacing, is_slide=False),
            tuple(map(float, orientation)),
            tuple(position.tolist()),
            float(slope),
            float(intercept),
            _get_rescaled_dtype(dataset, float(slope), float(intercept)),
            tuple(float(dataset.get(keyword) or 0) for keyword in _ORDER_KEYWORDS),
            is_timed="FrameTime" in dataset or "FrameTimeVector" in dataset,
        )

    return list(map(create_frame, range(frame_count)))


def _get_frame_value(dataset: Dataset, index: int, group_keyword: str, keyword: str) -> Any:
    """Look in the frame's functional groups, then in the shared ones, then at the top level."""
    per_frame, shared = dataset.get("PerFrameFunctionalGroupsSequence"), dataset.get("SharedFunctionalGroupsSequence")
    for groups in (per_frame and per_frame[index], shared and shared[0]):
        if groups and (group := groups.get(group_keyword)) and keyword in group[0]:
            return group[0].get(keyword)
    return dataset.get(keyword)


def _get_rescaled_dtype(dataset: Dataset, slope: float, intercept: float) -> np.dtype:
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return np.dtype(f"u{dataset.RedPaletteColorLookupTableDescriptor[2] // 8}")
    if "PixelRepresentation" not in dataset:
        return np.dtype(f"f{dataset.BitsAllocated // 8}")
    stored = np.dtype(f"{'ui'[dataset.PixelRepresentation]}{max(dataset.BitsAllocated // 8, 1)}")
    if (slope, intercept) == (1, 0):
        return stored
    bits = dataset.get("BitsStored") or dataset.BitsAllocated
    limits = (np.array([0, 2**bits - 1]) - (2 ** (bits - 1) if stored.kind == "i" else 0)) * slope + intercept
    if slope.is_integer() and intercept.is_integer():
        for dtype in (np.int16, np.int32):
            if np.iinfo(dtype).min <= limits.min() and limits.max() <= np.iinfo(dtype).max:
                return np.dtype(dtype)
    return np.result_type(stored, np.float32)


def _open_scene(path: Path, files: list[Path], frames: list[_Frame]) -> Image:
    if frames[0].layout.is_slide:
        from drmime.io.formats import OPENSLIDE

        image = OPENSLIDE.load_reader(path)(frames[0].path)
        files = _list_dicom_files(frames[0].path.parent)
    else:
        image = _open_frames(path, frames)
    companions = tuple(file for file in files if file != path)
    return replace(image, name=SERIES_NAME if path.is_dir() else path.name, path=path, companions=companions)


def _open_frames(path: Path, frames: list[_Frame]) -> Image:
    layout, frames = frames[0].layout, sorted(frames, key=lambda frame: frame.order)
    stack, step = {"T" if frames[0].is_timed else "Q": len(frames)}, None
    has_positions = all(len(frame.position) == 3 and len(frame.orientation) == 6 for frame in frames)
    direction = np.eye(3)
    if has_positions:
        row, column = np.reshape(frames[0].orientation, (2, 3))
        direction = np.column_stack([row, column, np.cross(row, column)])
        frames, stack, step = _sort_by_position(path, frames, direction[:, 2])
    dtype = np.result_type(*{frame.dtype for frame in frames})
    cache = BoundedCache[np.ndarray](_CACHE_BYTES)

    def read(page: int, box: Box) -> np.ndarray:
        return cache.get_or_compute(page, partial(_decode_frame, frames[page], dtype))[get_box_slices(box)]

    stack = {axis: count for axis, count in stack.items() if count > 1}
    image = Image(
        path.name,
        dtype,
        3 if layout.colour == "rgb" else 1,
        (Level(layout.size, read),),
        ImageGrid(layout.size),
        PixelMetadata(layout.colour),
        axes="".join(stack),
        counts=tuple(stack.values()),
        is_medical=True,
    )
    if layout.spacing is None:
        return image
    slice_spacing = 1.0
    if step is not None:
        # With a tilted gantry the slices advance obliquely to their normal, and the grid is sheared.
        is_tilted = np.linalg.norm(np.cross(step, direction[:, 2])) > _COSINE_TOLERANCE * np.linalg.norm(step)
        slice_spacing = float(np.linalg.norm(step))
        direction[:, 2] = step / slice_spacing if is_tilted else direction[:, 2]
    origin = frames[0].position if has_positions else (0, 0, 0)
    return set_patient_space(image, (*layout.spacing, slice_spacing), origin, direction)


def _sort_by_position(
    path: Path, frames: list[_Frame], normal: np.ndarray
) -> tuple[list[_Frame], dict[str, int], np.ndarray | None]:
    """Return the frames along T and Z, those axes' lengths, and the vector between slices if there are several."""
    positions = np.array([frame.position for frame in frames])
    distances = positions @ normal
    order = np.argsort(distances)
    slices = np.split(order, np.flatnonzero(np.diff(distances[order]) > _SAME_POSITION_MM) + 1)
    if len(set(map(len, slices))) > 1:
        raise DrmimeError(f"{path}: has more images at some slice positions than at others; remove the duplicates")
    indices = np.sort(slices, axis=1).T
    repeat_count, depth = indices.shape
    step = None
    if depth > 1:
        first, last = positions[indices[0, [0, -1]]]
        step = (last - first) / (depth - 1)
        errors = np.linalg.norm(positions[indices] - first - np.outer(range(depth), step), axis=-1)
        if errors.max() > _MAX_POSITION_ERROR * np.linalg.norm(step):
            gaps = np.linalg.norm(np.diff(positions[indices[0]], axis=0), axis=1)
            raise DrmimeError(
                f"{path}: its slices are not evenly spaced on a line (from {gaps.min():.3g} to {gaps.max():.3g} mm "
                "apart); add the missing slices, or resample the series to NIfTI"
            )
    return [frames[index] for index in indices.ravel()], {"T": repeat_count, "Z": depth}, step


def _decode_frame(frame: _Frame, dtype: np.dtype) -> np.ndarray:
    with translate_decoder_errors(frame.path):
        dataset = dcmread(frame.path, stop_before_pixels=frame.index is not None, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:  # The file has no preamble.
            dataset = dcmread(frame.path, force=True)
            is_implicit, is_little_endian = dataset.original_encoding
            explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
        has_pixels = any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))
        if frame.index is None and not has_pixels:
            raise DrmimeError(f"{frame.path}: is truncated or damaged: its pixel data is incomplete")
        pixels = pixel_array(dataset if has_pixels else frame.path, index=frame.index)
        if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
            pixels = apply_color_lut(pixels, dataset)[..., :3]
    if (frame.slope, frame.intercept) != (1, 0):
        pixels = convert_pixels(pixels * frame.slope + frame.intercept, dtype)
    return np.atleast_3d(pixels.astype(dtype, copy=False))
