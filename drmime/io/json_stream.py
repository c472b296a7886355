"""Incremental reading of a JSON file: small values are decoded whole, and large containers are iterated."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

_NON_WHITESPACE = re.compile(r"[^ \t\n\r]")
_MAX_TOKEN_LENGTH = 32
"""A decoding error within this distance of the buffer's end may be due to a truncated number or literal."""
WINDOW_LENGTH = 1 << 19
"""In characters. At least this much is buffered ahead, so a value up to this length is decoded whole."""


class JsonStream:
    """Methods raise json.JSONDecodeError on invalid syntax. `NaN` and `Infinity` are decoded as `msgspec.Raw`."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decoder = json.JSONDecoder(parse_constant=msgspec.Raw)
        self._buffer = ""
        self._index = 0
        self._buffer_offset = 0
        self._is_exhausted = False

    @property
    def offset(self) -> int:
        """The count of characters consumed."""
        return self._buffer_offset + self._index

    def get_error_offset(self, error: json.JSONDecodeError) -> int:
        return self._buffer_offset + error.pos

    def peek_character(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._index)):
            self._index = len(self._buffer)
            if self._is_exhausted:
                return ""
            self._fill_buffer(WINDOW_LENGTH)
        self._index = match.start()
        self._fill_buffer(WINDOW_LENGTH)
        return match[0]

    def matches_pattern(self, pattern: re.Pattern[str]) -> bool:
        self.peek_character()
        return bool(pattern.match(self._buffer, self._index))

    def decode_buffered_value(self) -> tuple[bool, Any]:
        """Return (True, the next value), or (False, None) without consuming it if it extends beyond the buffer."""
        self.peek_character()
        try:
            value, self._index = self._decoder.raw_decode(self._buffer, self._index)
        except json.JSONDecodeError as error:
            is_at_end = len(self._buffer) - error.pos < _MAX_TOKEN_LENGTH or error.msg.startswith("Unterminated")
            if self._is_exhausted or not is_at_end:
                raise
            return False, None
        return True, value

    def decode_value(self) -> Any:
        """Return the next value, whatever its length."""
        while not (result := self.decode_buffered_value())[0]:
            self._fill_buffer(2 * (len(self._buffer) - self._index))
        return result[1]

    def iterate_array(self) -> Iterator[int]:
        """Yield each element's index; the caller consumes the element."""
        return self._iterate_container("[", "]")

    def iterate_object(self) -> Iterator[str]:
        """Yield each member's key; the caller consumes the value."""
        for _ in self._iterate_container("{", "}"):
            if self.peek_character() != '"':
                raise json.JSONDecodeError("Expecting a key", self._buffer, self._index)
            key = self.decode_value()
            self._consume_character(":")
            yield key

    def _iterate_container(self, opening: str, closing: str) -> Iterator[int]:
        self._consume_character(opening)
        index = 0
        while self.peek_character() != closing:
            if index:
                self._consume_character(",")
            yield index
            index += 1
        self._index += 1

    def _consume_character(self, expected: str) -> None:
        if self.peek_character() != expected:
            raise json.JSONDecodeError(f"Expecting {expected!r}", self._buffer, self._index)
        self._index += 1

    def _fill_buffer(self, min_length: int) -> None:
        if len(self._buffer) - self._index < min_length and not self._is_exhausted:
            text = self._file.read(min_length)
            self._is_exhausted = len(text) < min_length
            self._buffer_offset += self._index
            self._buffer, self._index = self._buffer[self._index :] + text, 0
