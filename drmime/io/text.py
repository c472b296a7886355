"""Decoding of text and JSON files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, TextIO

from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike, translate_os_errors

MAX_TEXT_BYTES = 1 << 30
MAX_NESTING = 64

_BLOCK_BYTES = 1 << 20
_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"\[\]{}]++', re.DOTALL)


class NotTextError(DrmimeError):
    """A file is binary, or in an unsupported encoding."""


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    """Read a file of at most `limit` bytes in UTF-8, UTF-16 or Windows-1252."""
    with translate_os_errors(path, "read"), open(path, "rb") as file:
        if file.seek(0, 2) > limit:
            raise DrmimeError(f"{path}: is larger than the limit of {limit >> 20} MB for such a file")
        file.seek(0)
        return _decode_bytes(file.read(), path)[0]


def detect_encoding(path: PathLike) -> str:
    """Return the encoding for `open_text`, detected from the first block of `path` that is not ASCII text."""
    with translate_os_errors(path, "read"), open(path, "rb") as file:
        for block in iter(partial(file.read, _BLOCK_BYTES), b""):
            if not block.isascii() or b"\0" in block:
                # Two ASCII bytes at an even offset end a character in every supported encoding.
                sample = bytearray(block)
                while not sample[-2:].isascii() and (pair := file.read(2)):
                    sample += pair
                return _decode_bytes(bytes(sample), path)[1]
    return "utf_8"


@contextmanager
def open_text(path: PathLike, encoding: str) -> Iterator[TextIO]:
    """Open `path` for streaming, with universal newlines. Read and decoding errors become DrmimeError."""
    try:
        with translate_os_errors(path, "read"), open(path, encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise DrmimeError(f"{path}: has bytes that are invalid in {encoding}; save it as UTF-8 text") from error


def parse_json(text: str, path: PathLike) -> Any:
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in _ALL_BUT_BRACKETS.sub("", text))
    if any(depth > MAX_NESTING for depth in depths):
        raise DrmimeError(f"{path}: is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        return json.loads(text)
    except ValueError as error:
        raise DrmimeError(f"{path}: is damaged or not JSON: {error}") from error


def _decode_bytes(data: bytes, path: PathLike) -> tuple[str, str]:
    """Return the text and the name of its codec."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100, preemptive_behaviour=False)
    # Valid UTF-8 is also valid Windows-1252, but Windows-1252 is rarely valid UTF-8.
    best = max(matches, key=lambda match: match.multi_byte_usage, default=None)
    if best is None or "\0" in (text := str(best)):
        raise NotTextError(f"{path}: is not a text file; save it as UTF-8 text (from a spreadsheet, as CSV)")
    return text, "utf_8_sig" if best.encoding == "utf_8" else best.encoding
