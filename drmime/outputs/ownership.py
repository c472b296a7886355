"""The record of the files that drmime wrote into a directory."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from drmime.outputs.legacy import find_legacy_files

RECORD_NAME = ".drmime.json"

FileName = Annotated[str, msgspec.Meta(pattern=r"\A[^./\\\x00][^/\\\x00]*\Z")]
"""A visible file directly in the directory, so that a record cannot refer to anything outside it."""

_BLOCK_BYTES = 256 << 10
_MAX_BLOCK_COUNT = 16


class OwnershipRecord(msgspec.Struct):
    files: dict[FileName, str] = {}
    """The fingerprint of each file as drmime wrote it."""
    sources: dict[str, str] = {}
    """Fingerprints of the inputs of the result, by role. Empty if unknown."""
    version: int = 1


def read_ownership(directory: Path) -> OwnershipRecord:
    """Read the record, or infer it for a directory written by version 0.1.0. A damaged record owns nothing."""
    try:
        return msgspec.json.decode((directory / RECORD_NAME).read_bytes(), type=OwnershipRecord)
    except FileNotFoundError:
        return OwnershipRecord(compute_fingerprints(directory, find_legacy_files(directory)))
    except (OSError, msgspec.DecodeError, RecursionError):
        return OwnershipRecord()


def compute_fingerprints(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """The fingerprint of each of `names` that is a readable file."""
    return {name: fingerprint for name in names if (fingerprint := compute_fingerprint(directory / name))}


def compute_fingerprint(path: Path) -> str:
    """Size and CRC-32, which survive copying. Above 4 MiB the CRC covers evenly spaced blocks. Empty if unreadable."""
    if not os.path.isfile(path):
        return ""
    try:
        with path.open("rb") as file:
            size, checksum = os.fstat(file.fileno()).st_size, 0
            for offset in range(0, size, max(_BLOCK_BYTES, -(-size // _MAX_BLOCK_COUNT))):
                file.seek(offset)
                checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    except OSError:
        return ""
    return f"{size}:{checksum:08x}"
