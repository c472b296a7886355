"""A batch's index page. The pairs are embedded as JSON, and the browser renders one page of them at a time."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from drmime.io.batch_results import INDEX, REPORT, THUMBNAIL, Row, list_user_columns, read_results
from drmime.report.rendering import write_page

_VERDICT_ORDER = ("error", "unreliable", "ok")
_SHOWN_FIELDS = ("name", "verdict", "confidence", "mirrored", "landmark_error", "landmark_error_um", "fixed", "moving")


def write_index(directory: str | os.PathLike[str]) -> Path:
    """Write or replace a batch's index.html from its results.csv.

    Parameters
    ----------
    directory : path-like
        A directory written by `register_batch` or `drmime batch`.

    Returns
    -------
    Path
        The page.

    Raises
    ------
    DrmimeError
        If `directory` is not a batch directory, or the page cannot be written.

    Examples
    --------
    >>> write_index("results")
    """
    directory = Path(directory)
    _, rows = read_results(directory)
    write_index_page(rows, directory, directory / INDEX)
    return directory / INDEX


def write_index_page(rows: Iterable[Row], directory: Path, path: Path) -> None:
    """Write the page for `rows` to `path`. Its links are relative to `directory`, and omitted for missing files."""

    def make_link(row: Row, file_name: str) -> str | None:
        exists = row.verdict != "error" and (directory / row.name / file_name).is_file()
        return f"{quote(os.fsencode(row.name))}/{file_name}" if exists else None

    def describe_pair(row: Row) -> dict[str, Any]:
        return {name: getattr(row, name) for name in _SHOWN_FIELDS} | {
            "reason": _strip_directories(row.reason),
            "report": make_link(row, REPORT),
            "thumbnail": make_link(row, THUMBNAIL),
            "cells": [row.columns.get(name, "") for name in column_names],
        }

    rows = sorted(rows, key=lambda row: (_VERDICT_ORDER.index(row.verdict), row.confidence or 0))
    column_names = list_user_columns(rows)
    pairs = list(map(describe_pair, rows))
    # Lists instead of objects halve the page's size.
    data = {"keys": list(pairs[0]) if pairs else [], "pairs": [list(pair.values()) for pair in pairs]}
    write_page(
        "index.html",
        path,
        pairs=pairs,
        data=data,
        column_names=column_names,
        counts=Counter(row.verdict for row in rows),
    )


def _strip_directories(reason: str) -> str:
    """An error begins with a path, whose directory names may identify a patient. results.csv has the full text."""
    return re.sub(r"^.*[/\\](?=[^/\\]*: )", "", reason)
