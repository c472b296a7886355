"""Moves a complete set of staged files into a directory, as a transaction that survives a killed process.

Renaming the staging directory to `COMMIT_NAME` is the commit point. Before it the directory is untouched; after it
`complete_commit` is idempotent, and the next process that locks the directory runs it if this one dies.
"""

import filecmp
import logging
import os
import shutil
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path

import msgspec

from drmime.errors import DrmimeError
from drmime.outputs.ownership import (
    RECORD_NAME,
    FileName,
    OwnershipRecord,
    compute_fingerprint,
    compute_fingerprints,
    read_ownership,
)

log = logging.getLogger("drmime")

COMMIT_NAME = ".drmime-commit"
_JOURNAL_NAME = ".journal.json"


class _Journal(msgspec.Struct):
    previous: dict[FileName, str]
    """Fingerprints of the files that may be deleted."""
    obsolete: list[FileName]
    staged: list[FileName]
    marker: FileName | None


def commit_files(
    staging: Path,
    directory: Path,
    *,
    superseded: Collection[str],
    marker: str | None,
    sources: Mapping[str, str] | None,
    preserved: Collection[str],
) -> None:
    """See `OutputDirectory.publish`. The caller holds the lock of `directory`."""
    complete_commit(directory)
    previous = read_ownership(directory)
    staged = sorted((name for name in os.listdir(staging) if not name.startswith(".")), key=lambda name: name == marker)
    obsolete = [name for name in previous.files if name in superseded and name not in staged]
    remaining = {name: fingerprint for name, fingerprint in previous.files.items() if name not in obsolete}
    record = OwnershipRecord(
        remaining | compute_fingerprints(staging, staged), previous.sources if sources is None else dict(sources)
    )
    deletable = {name: fingerprint for name, fingerprint in previous.files.items() if name not in preserved}
    (staging / RECORD_NAME).write_bytes(msgspec.json.encode(record, order="sorted"))
    (staging / _JOURNAL_NAME).write_bytes(msgspec.json.encode(_Journal(deletable, obsolete, staged, marker)))
    staging.rename(directory / COMMIT_NAME)
    complete_commit(directory)


def complete_commit(directory: Path) -> None:
    """Apply the committed transaction of `directory`, if there is one. The caller holds its lock."""
    commit = directory / COMMIT_NAME
    if not commit.is_dir():
        return
    if (commit / RECORD_NAME).exists():
        try:
            journal = msgspec.json.decode((commit / _JOURNAL_NAME).read_bytes(), type=_Journal)
        except (msgspec.DecodeError, RecursionError) as error:
            raise DrmimeError(f"{commit}: holds an unpublished result with a damaged journal; remove it") from error
        pending = [name for name in journal.staged if (commit / name).exists()]
        if journal.marker in pending:
            _remove_or_back_up(directory / journal.marker, journal, commit)
        for name in journal.obsolete:
            _remove_or_back_up(directory / name, journal, commit)
        for name in pending:
            if not _is_deletable(directory / name, journal, commit):
                _back_up_file(directory / name)
            (commit / name).replace(directory / name)
        (commit / RECORD_NAME).replace(directory / RECORD_NAME)
    shutil.rmtree(commit)


def _is_deletable(path: Path, journal: _Journal, commit: Path) -> bool:
    """Whether `path` is absent, unchanged since drmime wrote it, or identical to its successor."""
    if not os.path.lexists(path) or compute_fingerprint(path) == journal.previous.get(path.name):
        return True
    successor = commit / path.name
    return path.is_file() and successor.is_file() and filecmp.cmp(path, successor, shallow=False)


def _remove_or_back_up(path: Path, journal: _Journal, commit: Path) -> None:
    if _is_deletable(path, journal, commit):
        path.unlink(missing_ok=True)
    else:
        _back_up_file(path)


def _back_up_file(path: Path) -> None:
    stem, dot, suffixes = path.name.partition(".")
    candidates = (path.with_name(f"{stem}.backup{number}{dot}{suffixes}") for number in count(1))
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    path.rename(backup)
    log.warning("%s: was edited or written by another command; it is kept as %s", path, backup.name)
