"""Locking, ownership and publication, independent of any command."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import list_visible_files
from hypothesis import given, settings
from hypothesis import strategies as st

from drmime import DrmimeError
from drmime.io.atomic import atomic_path, remove_abandoned_files, write_text
from drmime.io.snapshot import InputSnapshot
from drmime.outputs.directory import lock_directory

NAMES = ["a.txt", "b.ome.tif", "c", "done.json"]


def publish_files(directory, files):
    with lock_directory(directory) as output, output.stage_files() as staging:
        for name, text in files.items():
            (staging / name).write_text(text)
        output.publish(staging, superseded=NAMES, marker="done.json")


def read_files(directory):
    return {name: (directory / name).read_text() for name in list_visible_files(directory)}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.sets(st.sampled_from(NAMES))), max_size=6))
def test_user_files_survive_any_sequence_of_publications(tmp_path_factory, steps):
    directory, user_texts = tmp_path_factory.mktemp("result"), set()
    for index, (is_user, names) in enumerate(steps):
        files = {name: f"{index} {name}" for name in names}
        if is_user:
            user_texts -= {text for name, text in read_files(directory).items() if name in names}
            user_texts |= set(files.values())
            for name, text in files.items():
                (directory / name).write_text(text)
        else:
            publish_files(directory, files)
            assert files.items() <= read_files(directory).items()
            assert set(read_files(directory).values()) == user_texts | set(files.values())


KILLED_PUBLICATION = """
import os, sys
from pathlib import Path
from drmime.outputs.directory import lock_directory
remaining = int(sys.argv[2])
def kill_at_operation(event, arguments):
    global remaining
    if event in ("os.rename", "os.remove") and (remaining := remaining - 1) < 0:
        os._exit(9)
with lock_directory(Path(sys.argv[1])) as output, output.stage_files() as staging:
    for name in ("a.txt", "c", "done.json"):
        (staging / name).write_text("new")
    sys.addaudithook(kill_at_operation)
    output.publish(staging, superseded=["b.ome.tif"], marker="done.json")
"""


@pytest.mark.parametrize("operation_count", range(8))
def test_a_process_killed_during_publication_leaves_one_whole_result(tmp_path, operation_count):
    old = dict.fromkeys(["a.txt", "b.ome.tif", "done.json"], "old")
    new = dict.fromkeys(["a.txt", "c", "done.json"], "new")
    publish_files(tmp_path, old)
    assert subprocess.call([sys.executable, "-c", KILLED_PUBLICATION, tmp_path, str(operation_count)]) == 9
    if (tmp_path / "done.json").exists():
        assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} in (old, new)
    with lock_directory(tmp_path):
        pass
    assert read_files(tmp_path) == (new if operation_count else old)
    publish_files(tmp_path, {})
    assert read_files(tmp_path) == {}


@pytest.mark.parametrize("record", ["{", '{"files": {"../outside": "4:00000000"}}', "[]"])
def test_a_damaged_record_owns_nothing(tmp_path, record):
    publish_files(tmp_path, {"a.txt": "old"})
    (tmp_path / ".drmime.json").write_text(record)
    publish_files(tmp_path, {"a.txt": "new"})
    assert read_files(tmp_path) == {"a.txt": "new", "a.backup1.txt": "old"}


@pytest.mark.parametrize("has_flock", [True, False])
def test_the_lock_is_exclusive_and_leaves_nothing(tmp_path, monkeypatch, has_flock):
    def refuse_lock(*arguments):
        raise OSError(errno.ENOSYS, "not implemented")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", refuse_lock)
    with lock_directory(tmp_path / "a/b"):
        for _ in range(2):
            with pytest.raises(DrmimeError, match="another drmime process"), lock_directory(tmp_path / "a/b"):
                pass
    assert not os.listdir(tmp_path)


def test_the_next_write_removes_the_partial_file_of_a_killed_process(tmp_path):
    code = (
        "import os, sys; from drmime.io.atomic import atomic_path\n"
        "with atomic_path(sys.argv[1]) as path: path.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.call([sys.executable, "-c", code, tmp_path / "killed"]) == -signal.SIGKILL
    assert len(list(tmp_path.glob("*.part"))) == 1
    (tmp_path / ".drmime-notes.part").write_text("user")
    write_text(tmp_path / "next", "whole")
    assert read_files(tmp_path) == {"next": "whole", ".drmime-notes.part": "user"}


def test_a_partial_file_that_is_being_written_is_kept(tmp_path):
    with atomic_path(tmp_path / "a") as temporary:
        temporary.write_text("whole")
        remove_abandoned_files(tmp_path)
    assert read_files(tmp_path) == {"a": "whole"}


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("longer")])
def test_a_changed_input_is_reported_instead_of_the_error_it_causes(tmp_path, change):
    (tmp_path / "input").write_text("text")
    snapshot = InputSnapshot([tmp_path / "input"])
    snapshot.verify()
    with pytest.raises(DrmimeError, match=r"input: was .* while it was in use"), snapshot.verify_on_exit():
        change(tmp_path / "input")
        raise EOFError
