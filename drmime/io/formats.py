"""The table of image formats: how each is recognized, and which module reads it."""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from drmime.errors import DrmimeError
from drmime.io.atomic import is_zarr_directory

_SIGNATURE_BYTES = 132


@dataclass(frozen=True)
class Format:
    name: str
    reader: str
    """`module.function` in this package. It takes the path, and returns an `Image` or a list of `Scene`."""
    suffixes: tuple[str, ...]
    signature: bytes | None = None
    """A regular expression for the start of the file. None if only the suffix identifies the format."""
    needs_extra: bool = False

    def load_reader(self, path: Path) -> Callable[..., Any]:
        """Import the reader, and with it the format's library. `path` is the file that an error names."""
        module_name, function_name = self.reader.split(".")
        try:
            return getattr(importlib.import_module(f"drmime.io.{module_name}"), function_name)
        except ModuleNotFoundError as error:
            if not self.needs_extra:
                raise
            raise DrmimeError(
                f"{path}: reading {self.name} needs {error.name}, which is not installed; "
                "install drmime with its extra `formats`"
            ) from error


TIFF = Format(
    "TIFF",
    "tiff.open_tiff_at_plane",
    (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".svs", ".ndpi", ".scn", ".bif", ".qptiff", ".lsm"),
    rb"II[*+]\0|MM\0[*+]",
)
_CONTENT_FORMATS = (
    TIFF,
    Format("PNG", "pictures.open_png", (".png",), rb"\x89PNG"),
    Format("JPEG", "pictures.open_jpeg", (".jpg", ".jpeg"), rb"\xff\xd8\xff"),
)
"""Identified by their signature alone."""
_SUFFIX_FORMATS = (
    Format("NIfTI", "nifti.open_nifti", (".nii", ".nii.gz")),
    Format("NRRD", "itk_images.open_nrrd", (".nrrd", ".nhdr"), rb"NRRD000", needs_extra=True),
    Format("MetaImage", "itk_images.open_metaimage", (".mha", ".mhd"), needs_extra=True),
    Format("DICOM", "dicom.list_file_scenes", (".dcm", ".dicom"), rb".{128}DICM", needs_extra=True),
    Format("CZI", "zeiss.list_scenes", (".czi",), rb"ZISRAWFILE", needs_extra=True),
    Format("ND2", "nikon.list_scenes", (".nd2",), rb"\xda\xce\xbe\x0a", needs_extra=True),
    Format("LIF", "leica.list_scenes", (".lif",), needs_extra=True),
    Format("MRXS", "slides.open_mirax", (".mrxs",), needs_extra=True),
)
"""Identified by their suffix first: an MRXS file has the signature of a JPEG, and DICOM may have that of a TIFF."""
OME_ZARR = Format("OME-Zarr", "ome_zarr.list_scenes", (".zarr", ".ome.zarr"))
DICOM_DIRECTORY = Format("a directory of DICOM files", "dicom.list_directory_scenes", (), needs_extra=True)
OPENSLIDE = Format("a slide whose tiles must be stitched", "slides.open_slide", (), needs_extra=True)

IMAGE_SUFFIXES = tuple(suffix for entry in (*_CONTENT_FORMATS, *_SUFFIX_FORMATS, OME_ZARR) for suffix in entry.suffixes)
"""The usual suffixes of the supported formats. Some have two parts, such as `.nii.gz`."""

_UNSUPPORTED_FORMATS = {
    ".isyntax": ("iSyntax", "isyntax2raw and raw2ometiff"),
    **{f".{name.lower()}": (name, "Bio-Formats: bfconvert IN OUT.ome.tif") for name in ("VSI", "OIB", "OIR", "IMS")},
}


def has_image_suffix(path: PurePath) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)


def get_image_stem(path: PurePath) -> str:
    """Return the name of `path` without its suffix, which may have two parts: `brain` for `brain.nii.gz`."""
    suffix_length = max((len(suffix) for suffix in IMAGE_SUFFIXES if path.name.lower().endswith(suffix)), default=0)
    return path.name[:-suffix_length] or path.stem


def detect_format(path: Path) -> Format:
    if path.suffix.lower() in _UNSUPPORTED_FORMATS:
        name, converter = _UNSUPPORTED_FORMATS[path.suffix.lower()]
        raise DrmimeError(f"{path}: {name} is not read; convert it to TIFF with {converter}")
    if path.is_dir():
        return OME_ZARR if is_zarr_directory(path) else DICOM_DIRECTORY
    if path.exists() and not path.is_file():
        raise DrmimeError(f"{path}: is a device, not an image file")
    with open(path, "rb") as file:
        header = file.read(_SIGNATURE_BYTES)
    if not header:
        raise DrmimeError(f"{path}: is empty")
    for image_format in _SUFFIX_FORMATS:
        if path.name.lower().endswith(image_format.suffixes):
            return image_format
    for image_format in (*_CONTENT_FORMATS, *_SUFFIX_FORMATS):
        if image_format.signature and re.match(image_format.signature, header, re.DOTALL):
            return image_format
    if path.suffix.lower() == ".geojson":
        raise DrmimeError(f"{path}: GeoJSON is not an image, and is accepted as a mask only for a 2-D image")
    raise DrmimeError(f"{path}: is not a TIFF, PNG or JPEG image, nor in another supported format")
