import os
import re
import unicodedata

import numpy as np
import pytest
from commands import drmime, get_error_line, get_sample, read_rows, read_verdicts, read_xy, write_pairs
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from drmime import DrmimeError
from drmime.batch.folder import read_batch
from drmime.batch.names import make_safe_names
from drmime.batch.sources import read_source
from drmime.io.batch_results import BATCH_FILE_NAMES, Row, encode_results

COVER = (
    ",Image diagonal [pixels],Image size [pixels],Source image,Source landmarks,Target image,Target landmarks,status,"
    "Warped target landmarks,Warped source landmarks,Execution time [minutes]\n"
)


def test_fire_directory(tmp_path):
    images, truth, out = tmp_path / "FIRE/Images", tmp_path / "FIRE/Ground Truth", tmp_path / "out"
    images.mkdir(parents=True), truth.mkdir()
    for name in ("A01", "S01", "S02"):
        Image.fromarray(get_sample().fixed).save(images / f"{name}_1.jpg", quality=95)
        Image.fromarray(get_sample().moving).save(images / f"{name}_2.jpg", quality=95)
        np.savetxt(truth / f"control_points_{name}_1_2.txt", np.hstack(get_sample().landmarks(4)))
    (images / "S01_2.jpg").unlink()
    (truth / "control_points_S02_1_2.txt").write_text("1 2 3\n")

    result = drmime("batch", tmp_path, "-o", out, "--no-images")
    assert result.exit_code == 1 and "S01_2.jpg" in result.stderr and "four numbers" in result.stderr
    assert read_verdicts(out) == {"A01": "ok", "S01": "error", "S02": "error"}
    assert np.abs(read_xy(out / "A01/warped_points.csv") - get_sample().landmarks(4)[0]).mean() < 0.5
    directory = read_batch(out)
    assert (directory.kind, directory.rows[1].fixed_size) == ("fire", (256, 240))
    np.testing.assert_allclose(directory.read_landmark_pairs(directory.rows[1]), get_sample().landmarks(4))


def test_anhir_submission_covers_withheld_and_missing_pairs(tmp_path):
    write_pairs(tmp_path, 2)
    (tmp_path / "cover.csv").write_text(
        f'{COVER}0,351,"(240, 256)",m0.tif,m0.csv,f0.tif,f0.csv,training,,,\n'
        '1,351,"(240, 256)",m1.tif,m1.csv,f1.tif,withheld.csv,evaluation,,,\n'
        '2,500,"(300, 400)",a/gone.jpg,m0.csv,b/lost.jpg,f0.csv,training,,,\n'
    )
    out = tmp_path / "out"
    result = drmime("batch", tmp_path / "cover.csv", "-o", out, "--no-images")
    assert re.match(r"2 file.*\n  b/lost.jpg\n  a/gone.jpg\n", result.stderr)
    assert list(read_verdicts(out).values()) == ["ok", "ok", "error"]
    assert read_batch(out).rows[2].fixed_size == (400, 300)

    filled = dict.fromkeys(("Warped source landmarks", "Execution time [minutes]"), "")
    submitted = read_rows(out / "registration-results.csv")
    assert [row | filled for row in submitted] == read_rows(tmp_path / "cover.csv")
    assert submitted[2] | filled == submitted[2]
    for n, row in enumerate(submitted[:2]):
        warped_path = out / row["Warped source landmarks"]
        assert warped_path.read_text().startswith(",X,Y\n1,")
        assert np.abs(read_xy(warped_path) - read_xy(tmp_path / f"f{n}.csv")).mean() < 0.5
        assert 0 < float(row["Execution time [minutes]"]) < 60


@pytest.mark.skipif("DRMIME_DATA" not in os.environ, reason="DRMIME_DATA names no data directory")
def test_real_cover_table():
    source = read_source(f"{os.environ['DRMIME_DATA']}/anhir/dataset_medium.csv")
    assert (source.kind, len({entry.name for entry in source.entries})) == ("anhir", 481)
    assert (source.entries[0].inputs.fixed.name, source.entries[0].inputs.moving.name) == ("HE.jpg", "S1.jpg")


def test_directory_of_images_excludes_the_fixed_one(tmp_path):
    write_pairs(tmp_path / "in", 2)
    (tmp_path / "in/f1.tif").rename(tmp_path / "in/.hidden.tif")
    Image.fromarray(get_sample(2).moving).save(tmp_path / "in/m0.PNG")
    command = ("batch", tmp_path / "in", "-o", tmp_path / "out", "--no-images")
    assert "--fixed" in get_error_line(drmime(*command))
    assert drmime(*command, "--fixed", tmp_path / "in/f0.tif").exit_code == 0
    assert read_verdicts(tmp_path / "out") == {"m0": "ok", "m0-2": "ok", "m1": "ok"}


@pytest.mark.parametrize(
    "text",
    [
        "fixed,moving\nin/é.tif,in/b.tif\n",
        "\ufeffMy pairs;;\r\n;;\r\n Moving ;FIXED;Notes\r\nin/b.tif; in/é.tif ;x\r\n;;\r\n",
        'fixed\tmoving\n"in\\é.tif"\tin\\b.tif',
    ],
)
def test_table_dialects_are_read(tmp_path, text):
    (tmp_path / "pairs.csv").write_text(text, encoding="utf-8", newline="")
    (entry,) = read_source(tmp_path / "pairs.csv").entries
    assert (entry.name, entry.inputs.files) == ("b_to_é", [tmp_path / "in/é.tif", tmp_path / "in/b.tif"])


@pytest.mark.parametrize(("text", "message"), [("fixed,moving\n", "no pairs"), ("a,b\n1,2\n", "'fixed' and 'moving'")])
def test_a_table_without_pairs_is_refused(tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(DrmimeError, match=f"pairs.csv: .*{message}"):
        read_source(tmp_path / "pairs.csv")


def test_unsafe_names_stay_inside_the_directory(tmp_path):
    write_pairs(tmp_path / "in", 1)
    names = ["../escape", "=1+1", "results.csv", "a", "A"]
    table = tmp_path / "in/pairs.csv"
    table.write_text("name,fixed,moving\n" + "".join(f"{name},f0.tif,m0.tif\n" for name in names) + "z,f0.tif,\n")
    drmime("batch", table, "-o", tmp_path / "out", "--no-images")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    rows = read_rows(tmp_path / "out/results.csv")
    assert [row["name"] for row in rows] == ["_escape", "_1+1", "results.csv-2", "a", "A-2", "z"]
    assert len(list(tmp_path.glob("out/*/transform.json"))) == 5
    assert rows[-1]["reason"] == "pairs.csv: line 7 has nothing under 'moving'"


UNSAFE_NAMES = st.sampled_from(
    ["a", "A", "a-2", "..", "", "/a", "é", "e\u0301", "NUL", "index.html", "x" * 300, "-", "\udcff"]
)


@settings(derandomize=True, deadline=None)
@given(st.lists(UNSAFE_NAMES | st.text(), max_size=12))
def test_any_names_become_safe_and_distinct(requested):
    names = make_safe_names(requested, BATCH_FILE_NAMES)
    assert (
        len({unicodedata.normalize("NFC", name).lower() for name in [*names, *BATCH_FILE_NAMES]}) == len(requested) + 4
    )
    for name in names:
        assert re.fullmatch(r"[^.=+@/\\\0-][^/\\\0]*", name) and len(name.encode()) < 255 and name != "NUL"
    assert make_safe_names(names, BATCH_FILE_NAMES) == names


@settings(derandomize=True, deadline=None)
@given(st.text("=+-@'\t\r\n\",a é", max_size=6))
def test_any_reason_is_read_back_and_is_no_formula(tmp_path_factory, text):
    directory = tmp_path_factory.mktemp("batch")
    row = Row("a", "error", text, moving=text)
    (directory / "batch.json").write_text('{"kind": "table", "version": 1}')
    (directory / "results.csv").write_bytes(encode_results([row]))
    assert read_batch(directory).rows == [row]
    assert not any(cell.startswith(tuple("=+-@\t\r")) for cell in read_rows(directory / "results.csv")[0].values())
