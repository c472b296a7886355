"""Pair names that are safe as a directory on any system and as a spreadsheet cell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

MAX_NAME_BYTES = 120

_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*;=\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)


def make_safe_names(requested: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return a safe, distinct name for each of `requested`. A name that is already both is unchanged."""
    names = [_sanitize_name(name) for name in requested]
    used_keys = set(map(_normalize_name, reserved))
    duplicate_indices = []
    for index in sorted(range(len(names)), key=lambda index: names[index] != requested[index]):
        if _normalize_name(names[index]) in used_keys:
            duplicate_indices.append(index)
        used_keys.add(_normalize_name(names[index]))
    numbers: Counter[str] = Counter()
    for index in duplicate_indices:
        stem = names[index]
        while _normalize_name(names[index]) in used_keys:
            numbers[_normalize_name(stem)] += 1
            names[index] = f"{stem}-{numbers[_normalize_name(stem)] + 1}"
        used_keys.add(_normalize_name(names[index]))
    return names


def _sanitize_name(name: str) -> str:
    name = _UNSAFE.sub("_", name).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    name = name.lstrip(" .+-@'").rstrip(" .") or "pair"
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name


def _normalize_name(name: str) -> str:
    """Return the key that a case-insensitive and normalisation-insensitive file system compares."""
    return unicodedata.normalize("NFD", name).casefold()
