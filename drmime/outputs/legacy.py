"""Recognises the files of version 0.1.0, which kept no ownership record. The names here never change."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

_PREFIX_BYTES = 64


def find_legacy_files(directory: Path) -> list[str]:
    """Names that version 0.1.0 may have written into `directory`, according to the JSON files there."""
    names = []
    manifest = _read_prefix(directory / "batch.json")
    if manifest.startswith(b'{"kind":"'):
        names += ["batch.json", "results.csv", "index.html"]
        if manifest.startswith(b'{"kind":"anhir"'):
            names.append("registration-results.csv")
    is_batch_pair = _read_prefix(directory / "job.json").startswith(b'{"inputs":"')
    if is_batch_pair or _read_prefix(directory / "transform.json").startswith(b'{\n"format": "drmime'):
        names += ["transform.json", "warped.tif", "valid.tif", "canvas.json", "report.html"]
    if is_batch_pair:
        names += ["job.json", "thumbnail.jpg"]
    if _read_prefix(directory / "landmarks.json").startswith(b'{"fixed":'):
        names.append("landmarks.json")
        # There was one point file, with a single suffix. Among several candidates, none is claimed.
        point_files = [path.name for path in directory.glob("warped_points*") if path.stem == "warped_points"]
        if is_batch_pair and len(point_files) == 1 and _has_moving_landmarks(directory):
            names += point_files
    return names


def remove_legacy_staging(batch_directory: Path) -> None:
    """Remove what an interrupted 0.1.0 batch left in `.work`, and nothing else that is there."""
    work_directory = batch_directory / ".work"
    if not ((batch_directory / "batch.json").is_file() and (work_directory / "reserve").is_file()):
        return
    with suppress(OSError):
        if run_directories := [path for path in work_directory.iterdir() if re.fullmatch("[0-9a-f]{16}", path.name)]:
            for path in run_directories:
                shutil.rmtree(path)
            (work_directory / "reserve").unlink()
            work_directory.rmdir()


def _has_moving_landmarks(directory: Path) -> bool:
    return b'"moving":[' in (directory / "landmarks.json").read_bytes()


def _read_prefix(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_PREFIX_BYTES)
    return b""
