"""A directory holds one kind of result, because the kinds share file names such as report.html."""

import os
from pathlib import Path
from typing import Literal

from drmime.errors import DrmimeError
from drmime.io.batch_results import MANIFEST, SERIES_MANIFEST, TRANSFORM
from drmime.outputs.ownership import read_ownership

ResultKind = Literal["pair", "series", "batch"]

_MARKERS: dict[ResultKind, str] = {"pair": TRANSFORM, "series": SERIES_MANIFEST, "batch": MANIFEST}


def check_result_kind(directory: Path, kind: ResultKind) -> None:
    """Raise DrmimeError if drmime wrote a result of another kind than `kind` into `directory`.

    Version 0.1.0 could write a pair and a batch into one directory, which stays writable for both.
    """
    present = [found for found, marker in _MARKERS.items() if os.path.isfile(directory / marker)]
    if present in ([], [kind]):
        return
    owned_names = read_ownership(directory).files
    owned = [found for found in present if _MARKERS[found] in owned_names]
    if owned and kind not in owned:
        raise DrmimeError(
            f"{directory}: holds the result of a {owned[0]} ({_MARKERS[owned[0]]}), "
            f"which that of a {kind} cannot replace; choose another output directory"
        )
