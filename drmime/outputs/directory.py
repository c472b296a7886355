"""Exclusive write access to a result directory."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from drmime.errors import DrmimeError
from drmime.io.atomic import PathLike, check_output, remove_abandoned_files, translate_os_errors
from drmime.io.locks import try_lock
from drmime.outputs.kinds import ResultKind, check_result_kind
from drmime.outputs.publication import commit_files, complete_commit

LOCK_NAME = ".drmime-lock"
WORK_NAME = ".drmime-work"


@dataclass(frozen=True)
class OutputDirectory:
    """A directory that this process has locked with `lock_directory`."""

    path: Path
    abandoned_names: frozenset[str]
    """What a killed process had in its staging directories."""

    def check_names(self, names: Iterable[str], *, overwrite: bool, inputs: Collection[PathLike] = ()) -> None:
        """Raise DrmimeError if one of `names` is in `inputs`, or exists and `overwrite` is false."""
        for name in names:
            check_output(self.path / name, overwrite=overwrite, inputs=inputs)

    def create_staging(self) -> Path:
        """Create an empty directory, which is removed with the lock at the latest. Its path is absolute."""
        staging = self.path.absolute() / WORK_NAME / os.urandom(8).hex()
        with translate_os_errors(self.path, "written"):
            staging.mkdir(parents=True)
        return staging

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield a staging directory for `publish`. Errors in the block name each file by its final path."""
        staging = self.create_staging()
        try:
            yield staging
        except DrmimeError as error:
            raise DrmimeError(str(error).replace(str(staging), str(self.path))) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def publish(
        self,
        staging: Path,
        *,
        superseded: Collection[str] = (),
        marker: str | None = None,
        sources: Mapping[str, str] | None = None,
        preserved: Collection[str] = (),
    ) -> None:
        """Move the files of `staging` into the directory, all or none, and record them as owned.

        Only an owned, unmodified file is ever deleted. Any other that has to go is renamed to `STEM.backupN.SUFFIX`.

        Args:
            staging: A flat directory on the same file system. It is consumed.
            superseded: Names of the earlier result. Those that are owned and not in `staging` are removed.
            marker: The file whose presence means that the result is complete. It is removed first and added last.
            sources: Fingerprints of the inputs, by role, to record. None keeps the recorded ones.
            preserved: Names to back up even if they are owned.
        """
        with translate_os_errors(self.path, "written"):
            commit_files(staging, self.path, superseded=superseded, marker=marker, sources=sources, preserved=preserved)


@contextmanager
def lock_directory(path: Path, kind: ResultKind | None = None) -> Iterator[OutputDirectory]:
    """Create and lock `path`, and clean up after a killed process. Raises DrmimeError if it is already locked.

    With `kind`, it also raises DrmimeError if `path` holds another kind of result.
    On exit, staged files are removed, and so are the directories that this call created if they are empty.
    """
    with ExitStack() as stack:
        with translate_os_errors(path, "written"):
            for parent in reversed([parent for parent in (path, *path.parents) if not os.path.lexists(parent)]):
                parent.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, parent)
            if not stack.enter_context(try_lock(path / LOCK_NAME)):
                raise DrmimeError(f"{path}: another drmime process is writing to this directory (it holds {LOCK_NAME})")
            abandoned_names = frozenset(staged.name for staged in (path / WORK_NAME).glob("*/*"))
            complete_commit(path)
            shutil.rmtree(path / WORK_NAME, ignore_errors=True)
            remove_abandoned_files(path)
            if kind:
                check_result_kind(path, kind)
        try:
            yield OutputDirectory(path, abandoned_names)
        finally:
            with suppress(OSError, DrmimeError):  # A signal may have interrupted a publication.
                complete_commit(path)
            shutil.rmtree(path / WORK_NAME, ignore_errors=True)


def recover_directory(path: Path) -> None:
    """Clean up after a killed process, if one left anything in `path` and no live one holds its lock."""
    with suppress(OSError, DrmimeError):
        if any(name.startswith(".drmime-") for name in os.listdir(path)):
            with lock_directory(path):
                pass


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
