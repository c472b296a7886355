"""Downloading, unpacking and atomic directory creation for the data scripts."""

import hashlib
import http.client
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import wrap_file

from drmime import DrmimeError
from drmime.batch.sources import Source

SEVEN_ZIP = ("7zz", "7z")
TIMEOUT_SECONDS = 60

output_argument = click.argument("output_directory", metavar="OUT", type=click.Path(file_okay=False, path_type=Path))


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a staging directory, renamed to `output_directory` on success, and a scratch directory beside it."""
    try:
        if output_directory.exists() and any(output_directory.iterdir()):
            raise DrmimeError(f"{output_directory}: exists and is not empty")
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=output_directory.parent) as temporary:
            staged, scratch = Path(temporary, "staged"), Path(temporary, "scratch")
            staged.mkdir()
            scratch.mkdir()
            yield staged, scratch
            staged.replace(output_directory)
    except (DrmimeError, OSError) as error:
        raise click.ClickException(str(error)) from None


def download_file(url: str, file: Path) -> None:
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, file.open("wb") as saved:
            size = int(response.headers.get("Content-Length", 0))
            console = Console(stderr=True)
            with wrap_file(response, size, console=console, disable=not console.is_terminal) as source:
                shutil.copyfileobj(source, saved)
        if file.stat().st_size < size:
            raise OSError(f"it stopped after {file.stat().st_size} of {size} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DrmimeError(f"{url}: the download failed ({error}); fetch it in a browser and give --archive") from None


def check_digest(file: Path, sha256: str) -> None:
    with file.open("rb") as stream:
        actual = hashlib.file_digest(stream, "sha256").hexdigest()
    if actual != sha256.lower():
        raise DrmimeError(f"{file.name}: its SHA-256 is {actual}, not {sha256}")


def unpack_archive(source: Path, scratch: Path) -> list[Path]:
    """The plain files of an archive, or of a directory that is already unpacked, as copies that may be moved."""
    directory = Path(tempfile.mkdtemp(dir=scratch))
    if source.is_dir():
        if directory.resolve().is_relative_to(source.resolve()):
            raise DrmimeError(f"{source}: choose an output directory outside it")
        shutil.copytree(source, directory, copy_function=shutil.copyfile, dirs_exist_ok=True)
    else:
        _extract_archive(source, directory)
    return sorted(file for file in directory.rglob("*") if file.is_file() and not file.is_symlink())


def _extract_archive(archive: Path, directory: Path) -> None:
    """Python's own library reads neither FIRE's 7z nor ANHIR's split zip. 7-Zip does, and checks every CRC."""
    program = next(filter(None, map(shutil.which, SEVEN_ZIP)), None)
    if program is None:
        raise DrmimeError(f"{archive.name}: unpacking needs 7-Zip (7z or 7zz); install it, or give a directory")
    command = [program, "x", "-y", f"-o{directory}", "--", str(archive.absolute())]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if process.returncode:
        cause = " ".join(process.stderr.replace(str(archive.absolute()), "").split())[:200]
        raise DrmimeError(f"{archive.name}: cannot be unpacked; it may be damaged or lack a part (7-Zip says: {cause})")


def move_file(file: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    file.replace(destination)


def check_pairs(source: Source) -> None:
    """Refuse a set in which `drmime batch` could not open an image or read a landmark file."""
    problems = []
    for entry in source.entries:
        try:
            if entry.problem:
                raise DrmimeError(entry.problem)
            entry.inputs.open()
            for side in ("fixed", "moving"):
                entry.read_landmarks(side)
        except DrmimeError as error:
            problems.append(source.strip_root(str(error)))
    if problems:
        examples = "; ".join(list(dict.fromkeys(problems))[:3])
        raise DrmimeError(f"{len(problems)} of {len(source.entries)} pairs are incomplete or damaged: {examples}")
