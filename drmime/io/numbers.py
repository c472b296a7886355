"""Parsing of numeric cells with a decimal point or a decimal comma. An ambiguous cell is an error."""

import math
import re
from collections.abc import Iterable


def _compile_number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands_mark}'\u2019\u00a0\u202f ]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{integer}(?:[{decimal_mark}]\d+|\.)?|[{decimal_mark}]\d+)(?:[eE][+-]?\d+)?")


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER_PATTERNS.values())


def detect_decimal_mark(cell_chunks: Iterable[list[str]], separator: str) -> str | None:
    """Return the decimal mark of a table's numeric cells, or None if `1,234` and `1.234` are ambiguous in it.

    `cell_chunks` is consumed only up to the first chunk that determines the mark.
    """
    any_has_comma, all_have_comma = False, True
    for cells in cell_chunks:
        text = "".join(cells)
        any_has_comma = any_has_comma or "," in text
        all_have_comma = all_have_comma and all("," in cell for cell in cells)
        if "." in text and separator != ";" and not any_has_comma:
            return "."
        if "." in text or "," in text:
            for cell in cells:
                marks = [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell.strip())]
                if len(marks) == 1:
                    return marks[0]
    # Semicolons are the separator of locales with a decimal comma.
    if separator == ";":
        return "," if all_have_comma else None
    return None if any_has_comma else "."


def parse_number(cell: str, decimal_mark: str | None) -> float:
    """Raise ValueError with a message for the user unless `cell` is an unambiguous finite number."""
    if not _NUMBER_PATTERNS[decimal_mark or "."].fullmatch(cell):
        raise ValueError(f"{cell[:40]!r} is not a number" if cell else "a coordinate is missing")
    if decimal_mark is None and ("," in cell or "." in cell):
        raise ValueError(f"{cell!r} may have decimals or thousands; save with other than three decimals")
    value = float(re.sub(rf"[^\deE+\-{decimal_mark or '.'}]", "", cell).replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(f"{cell[:40]!r} is too large")
    return value
