"""Finished work on disk, from which an interrupted run resumes."""

import hashlib
import os
import shutil
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from drmime import __version__
from drmime.errors import DrmimeError
from drmime.io.atomic import translate_os_errors
from drmime.series.inputs import SeriesImage, list_files
from drmime.transforms.series import ImageAlignment
from drmime.transforms.series_serialization import (
    TRANSFORMS,
    AlignmentFile,
    LineSpan,
    decode_alignment,
    encode_alignment,
)

CHECKPOINT_NAME = ".drmime-checkpoint"


class RunCancelled(Exception):
    """Ends a worker thread after another thread has failed or was interrupted."""


def open_checkpoint(output_directory: Path, images: Sequence[SeriesImage], parameters: object) -> Path:
    """Create or find the checkpoint directory of this job, and remove that of any other job.

    `parameters` is everything besides `images` that the alignments depend on.
    """
    digest = hashlib.sha256(msgspec.json.encode([__version__, parameters]))
    for image in images:
        digest.update(repr((image.matched_pages, image.channels, image.is_volume and image.grid)).encode())
    for file in list_files(images):
        # An array has no state by which a later run could recognise it.
        digest.update(repr(file.header.snapshot.states).encode() if file.absolute_path else os.urandom(16))
    path = output_directory / CHECKPOINT_NAME / digest.hexdigest()[:32]
    with translate_os_errors(output_directory, "written"):
        if not path.is_dir():
            remove_checkpoint(output_directory)
        path.mkdir(parents=True, exist_ok=True)
    return path


def remove_checkpoint(output_directory: Path) -> None:
    shutil.rmtree(output_directory / CHECKPOINT_NAME, ignore_errors=True)


class AlignmentLog(AlignmentFile):
    """transforms.jsonl while one thread appends to it. Other threads block until the line that they read exists."""

    def __init__(self, directory: Path, image_count: int) -> None:
        """Keep the valid lines of an earlier run."""
        super().__init__(directory / TRANSFORMS, [])
        self._image_count, self._byte_count = image_count, 0
        self._changed, self._is_cancelled = threading.Condition(), False
        if self.path.exists():
            with translate_os_errors(self.path, "written"), self.path.open("r+b") as file:
                with suppress(ValueError, msgspec.MsgspecError):
                    while len(self.spans) < image_count and (line := file.readline()).endswith(b"\n"):
                        decode_alignment(line)
                        self._add_span(line)
                file.truncate(self._byte_count)

    def __len__(self) -> int:
        return self._image_count

    def __getitem__(self, index: int) -> ImageAlignment:  # type: ignore[override]
        if index >= self._image_count:
            raise IndexError(index)
        with self._changed:
            self._changed.wait_for(lambda: self._is_cancelled or index < len(self.spans))
        self.check_cancelled()
        return super().__getitem__(index)

    def append(self, alignment: ImageAlignment) -> None:
        line = encode_alignment(alignment)
        try:
            with self.path.open("ab") as file:
                file.write(line)
        except OSError as error:
            raise DrmimeError(f"{self.path.parents[2] / TRANSFORMS}: cannot be written: {error.strerror}") from error
        with self._changed:
            self._add_span(line)
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()

    def check_cancelled(self) -> None:
        if self._is_cancelled:
            raise RunCancelled

    def _add_span(self, line: bytes) -> None:
        self.spans.append(LineSpan(self._byte_count, len(line), zlib.crc32(line)))
        self._byte_count += len(line)
