import csv
import io
import json
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from drmime_cli.main import main
from hypothesis import given, settings
from hypothesis import strategies as st
from known_transforms import make_transform, similarity

from drmime import DrmimeError
from drmime.geometry.point_map import PointMap
from drmime.io import geojson, json_stream, tables
from drmime.io.point_arrays import convert_points
from drmime.io.points import open_point_file, read_points, write_transformed_points
from drmime.io.tables import read_table

XY = [[1.5, 20], [300, -4.25]]
ROTATION_180 = make_transform((100, 100), (100, 100), similarity(180, centre=(49.5, 49.5)))


def write_input(directory, text, encoding="utf-8"):
    (directory / "points").write_bytes(text.encode(encoding))
    return directory / "points"


@pytest.mark.parametrize(
    "text",
    [
        ",X,Y\n1,1.5,20\n2,300,-4.25\n",
        " \tArea\tX\tY\n1\t9\t2\t20.5\n2\t0\t300\t-4.25",
        " ,X,Y\n1,1.5,20\n2,300,-4.25\n",
        "XM,YM\n2,20.5\n300.5,-3.75\n",
        "CellID,Y_centroid,X_centroid\n1,20,1.5\n2,-4.25,300\n",
        "Name\tCentroid X px\tCentroid Y px\na b\t2\t20.5\nc\t300.5\t-3.75\n",
        "label,centroid-0,centroid-1\n1,20,1.5\n2,-4.25,300\n",
        "Location_Center_X,Location_Center_Y\n1.5,20\n300,-4.25\n",
        "y [px],x [px]\r20,1.5\r-4.25,300\r",
        "y,x\r\n20,1.5\r\n\r\n,\r\n-4.25,3e2\r\n",
        'Cells, slide 3\n\n"X"; "Y"\n1,5;20\n300;-4,25\n',
        "sep=;\nx;y\n1.5;20\n300;-4.25\n",
        'x,y\n"1,5",20\n300,"-4,25"\n',
        "1.5,20\n300,-4.25\n",
        "1.5, 20\n300, -4.25\n",
        "# x y\n  1.5   20 \n300 -4.25\n",
        "1,5\t20\n300\t-4,25\n",
        "index,axis-0,axis-1\n0,20,1.5\n1,-4.25,300\n",
        "index,axis-0,axis-1,axis-2\n0,7,20,1.5\n1,7,-4.25,300\n",
        "point\n2\n1.5 20\n300 -4.25\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_round_trips(tmp_path, text, encoding):
    points = read_points(write_input(tmp_path, text, encoding))
    assert points.xy.tolist() == XY
    points.write(tmp_path / "out", points.xy + np.array([1000.123, 0.001]))
    np.testing.assert_allclose(read_points(tmp_path / "out").xy, np.add(XY, [1000.123, 0.001]))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Größe", "µm²", "Zoë’s", "Å ñ ü"])  # noqa: RUF001
def test_non_ascii_text_is_decoded(tmp_path, encoding, word):
    table = read_table(write_input(tmp_path, f"Fixed;Moving points\n{word};b\n", encoding), ["fixed", "moving_points"])
    assert (table.get_column("fixed"), table.get_column("moving_points"), table.get_column("name")) == (
        [word],
        ["b"],
        [""],
    )


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.tuples(st.floats(-1e6, 1e6), st.text('ab,;"\n\té0細= '), st.floats(-1e6, 1e6)), max_size=5),
    separator=st.sampled_from(",;\t"),
)
def test_other_columns_pass_through_in_order(tmp_path_factory, rows, separator):
    text, directory = io.StringIO(), tmp_path_factory.mktemp("points")
    cells = [(f"{x:.5f}", note, f"{y:.5f}") for x, note, y in rows]
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("x", "note", "y"), *cells])
    points = read_points(write_input(directory, text.getvalue()))
    points.write(directory / "out", points.xy[:, ::-1])
    with open(directory / "out", newline="", encoding="utf-8") as file:
        written = [(float(x), note, float(y)) for x, note, y in list(csv.reader(file, delimiter=separator))[1:]]
    assert written == [(float(y), note, float(x)) for x, note, y in cells]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no points"),
        ("x,y\n1,2\n3,abc\n", "line 3: 'abc' is not a number"),
        ("x,y\n1,nan\n", "line 2: 'nan' is not a number"),
        ("x,y\n1\n", "line 2: a coordinate is missing"),
        ("x,y\n1,5,2,5\n", "line 2 has more cells"),
        ('x,y\n"1,234",5\n', "line 2: '1,234' may have decimals or thousands"),
        ("x,y,X\n1,2,3\n", "exactly one column named 'x'"),
        ('x,y,note\n1,2,"open\n3,4,b\n', "line 2 has unbalanced quotes"),
        ("Name\tCentroid X µm\tCentroid Y µm\ncell\t1.5\t2\n", "'Name', 'Centroid X µm', .*`columns="),
        ("id,u,v\n1,2,3\n", "'id', 'u', 'v'.*`columns="),
        ("row,col,label\n1,2,a\n", "'row', 'col', 'label'.*`columns="),
        ("# row col\n1 2\n", "'col'.*`columns="),
        ('{"type": "Point", "coordinates": [1, NaN]}', "not valid GeoJSON.*1,NaN"),
        ('{"type": "Point", "coordinates": [1, 2]', "damaged or not JSON"),
        ('// exported\n{"type": "Point", "coordinates": [1, 2]}', "GeoJSON that starts with a comment"),
        ('# a\n/* b\n */ [{"type": "Point", "coordinates": [1, 2]}]', "GeoJSON that starts with a comment"),
        ("1,2,3\n", "over two numbers"),
        ("row,column\n1,2\n", "'row', 'column'.*`columns="),
        (",X\n1,434\n", "line 1 is neither"),
        ("#DIV/0!,2\n3,4\n", "line 1 is neither"),
        ("name,x,y\na,1,2\nTotal,1,2\n", "line 3 is a summary"),
        ("1o,2\n3,4\n", "line 1 is neither"),
        ("point\n3\n1 2\n", "declares 3 points but contains 1"),
        ("PK\x03\x04\0\0", "not a text file"),
        ('{"type": "Point", "coordinates": [1, "a"]}', "not valid GeoJSON"),
        ('{"name": 1}', "not valid GeoJSON"),
        pytest.param("[" * 100_000, "nested deeper", id="nested"),
    ],
)
def test_bad_or_ambiguous_file_reports_the_cause(tmp_path, text, message):
    with pytest.raises(DrmimeError, match=f"points: .*{message}"):
        read_points(write_input(tmp_path, text))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*'xy,;\t \n\r".-e[]{}:', "1", "23", "point", "axis-0", "axis-1"])).map("".join))
def test_any_text_gives_points_or_one_line(tmp_path_factory, text):
    try:
        assert np.isfinite(read_points(write_input(tmp_path_factory.mktemp("points"), text)).xy).all()
    except DrmimeError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("bare", [False, True])
def test_geojson_has_a_corner_origin_and_keeps_its_properties(tmp_path, bare):
    def make_document(scale):
        ring = [[0, 0], [4 * scale, 0], [0, 2 * scale], [0, 0]]
        point = {"type": "Point", "coordinates": [3 * scale, scale, 9]}
        cell = {
            "type": "Feature",
            "bbox": [0, 0, 4 * scale, 2 * scale],
            "geometry": {"type": "MultiPolygon", "coordinates": [[ring]]},
            "nucleusGeometry": {"type": "GeometryCollection", "geometries": [point]},
            "properties": {"name": "é [", "coordinates": [5, 6]},
        }
        features = [cell, {"type": "Feature", "geometry": None}]
        return features if bare else {"type": "FeatureCollection", "features": features}

    points = read_points(write_input(tmp_path, json.dumps(make_document(1))))
    assert points.xy[1].tolist() == [3.5, -0.5]
    points.write(tmp_path / "out", points.xy * 2 + 0.5)
    assert json.loads((tmp_path / "out").read_text()) == make_document(2)


def run_command(directory, text, *options, transform=ROTATION_180, source="moving", encoding="utf-8"):
    """Return the output file's text or, if the command fails and leaves no output, its error."""
    transform.save(directory / "transform.json")
    arguments = [directory / "transform.json", write_input(directory, text, encoding), "-o", directory / "out"]
    result = CliRunner().invoke(main, ["points", *map(str, arguments), "--from", source, "--overwrite", *options])
    if result.exit_code:
        assert not (directory / "out").exists()
        return result.stderr or str(result.exception)
    return (directory / "out").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" ,X,Y,XM,YM\n1,10.500,20.500,10.500,20.500\n", [], [1, 89.5, 79.5, 89.5, 79.5]),
        (" ,X,Y\n1,10.5,20.5\n", [], [1, 88.5, 78.5]),
        (" ,X,Y\n1,10.5,20.5\n", ["--origin", "corner"], [1, 89.5, 79.5]),
        (" ,Area,X,Y\n1,0,10,20\n", [], [1, 0, 89, 79]),
        ("Area,X,Y\n4,10,20\n", [], [4, 89, 79]),
        ("x,y,X_centroid,Y_centroid\n1,2,3,4\n", [], [98, 97, 96, 95]),
        ("x,y,XM,YM\n1,2,3,4\n", ["--columns", "XM, YM"], [1, 2, 97, 96]),
        ("x,y,X,Y\n1,2,3,4\n", ["--columns", "X,Y"], [1, 2, 96, 95]),
        ('a,b,"c, 1",d\n1,2,3,4\n', ["--columns", "a,b", "--columns", '"c, 1",d'], [98, 97, 96, 95]),
    ],
)
def test_coordinate_columns_are_transformed_about_their_origin(tmp_path, text, options, expected):
    assert list(map(float, run_command(tmp_path, text, *options).splitlines()[1].split(","))) == expected


def test_columns_option_gives_x_first(tmp_path):
    shift = make_transform((9, 9), (9, 9), similarity(shift=(5, 0)))
    output = run_command(tmp_path, "row,col\n1,2\n", "--columns", "col,row", transform=shift, source="fixed")
    assert output == "row,col\n1.000000,7.000000\n"


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a,b\n1,2\n", "a,c", "found 'a', 'b'"),
        ("a,b\n1,2\n", "a", "expected two column names"),
        ("a,b\n1,2\n", "a,a", "names a column twice"),
        ("X µm,Y µm\n1,2\n", "X µm,Y µm", "is in µm"),
        ('{"type": "Point", "coordinates": [1, 2]}', "a,b", "only to tables"),
    ],
)
def test_invalid_columns_option_is_rejected(tmp_path, text, columns, message):
    assert message in run_command(tmp_path, text, "--columns", columns)


def test_long_header_and_long_cell_leave_the_csv_limit_unchanged(tmp_path):
    limit, names = csv.field_size_limit(), ",".join(f"gene_{index}" for index in range(20_000))
    cells = "n" * 200_000 + ",0" * 19_999
    assert run_command(tmp_path, f"{names},x,y\n{cells},1,2\n") == f"{names},x,y\n{cells},98.000000,97.000000\n"
    assert csv.field_size_limit() == limit < 200_000


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_encoding_and_decimal_mark_may_first_appear_after_many_chunks(tmp_path, encoding):
    text = "x\ty\tnote\n" + f"1\t2\t{'a' * 500}\n" * 2500 + "1,5\t2\tGröße\n"
    lines = run_command(tmp_path, text, encoding=encoding).splitlines()
    assert (len(lines), lines[1][:9], lines[-1]) == (2502, "98,000000", "97,500000\t97,000000\tGröße")


def test_error_in_a_late_chunk_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_LENGTH", 50)
    assert "line 104: 'b' is not a number" in run_command(tmp_path, 'x,y,n\n1,2,"a\nb"\n' + "1,2\n" * 100 + "1,b\n")


def measure_distances(points, polyline):
    starts, chords = polyline[:-1], np.diff(polyline, axis=0)
    offsets = points[:, np.newaxis] - starts
    fractions = np.clip((offsets * chords).sum(axis=2) / (chords**2).sum(axis=1), 0, 1)
    return np.linalg.norm(offsets - fractions[..., np.newaxis] * chords, axis=2).min(axis=1)


@pytest.mark.parametrize("source", ["moving", "fixed"])
@pytest.mark.parametrize("scale", [0.1, 1, 10])
def test_outline_follows_a_deformation(tmp_path, source, scale):
    transform = make_transform((800, 600), (800, 600), similarity(20, scale), bend=20)
    ring = np.random.default_rng(0).uniform(-300, 1100, (8, 2))[[*range(8), 0]] * (scale if source == "moving" else 1)
    document = json.dumps({"type": "Polygon", "coordinates": [ring.tolist()]})
    outline = np.array(
        json.loads(run_command(tmp_path, document, transform=transform, source=source))["coordinates"][0]
    )
    function = transform.to_fixed if source == "moving" else transform.to_moving
    expected = function(np.linspace(ring[:-1], ring[1:], 400).reshape(-1, 2) - 0.5) + 0.5
    assert measure_distances(expected, function(ring - 0.5) + 0.5).max() > 1
    assert measure_distances(expected, outline).max() < 0.25
    assert outline[0].tolist() == outline[-1].tolist() and len(outline) < 2500


def test_only_curved_edges_get_vertices_and_these_interpolate_z(tmp_path):
    positions = [[0, 10, 0], [800, 500, 8]]
    document = json.dumps([{"coordinates": positions, "type": name} for name in ("MultiPoint", "LineString")])
    bent = make_transform((800, 600), (800, 600), bend=20)
    points, line = (item["coordinates"] for item in json.loads(run_command(tmp_path, document, transform=bent)))
    assert len(points) == 2 < len(line)
    x, _, z = np.c_[bent.to_moving(np.array(line)[:, :2] - 0.5) + 0.5, np.array(line)[:, 2]].T
    np.testing.assert_allclose(z, x / 100, atol=1e-3)
    assert len(json.loads(run_command(tmp_path, document))[1]["coordinates"]) == 2


def test_qupath_ellipse_flag_is_removed_and_child_objects_move(tmp_path):
    def make_feature(x, children, **flags):
        geometry = {"type": "Polygon", "coordinates": [[[x, x], [50, x], [x, 50], [x, x]]], **flags}
        return {"type": "Feature", "geometry": geometry, "properties": {"childObjects": children}}

    document = make_feature(10, [make_feature(20, [make_feature(30, [], isEllipse=True)])], isEllipse=True)
    expected = make_feature(90, [make_feature(80, [make_feature(70, [])])])
    assert json.loads(run_command(tmp_path, json.dumps(document))) == expected


def test_newline_delimited_geojson_keeps_nan_measurements(tmp_path):
    line = '{{"geometry":{{"type":"Point","coordinates":[{0},{0}]}},"properties":{{"mean":NaN}}}}\n'
    assert run_command(tmp_path, line.format(10.0) * 2) == line.format(90.0) * 2


POSITIONS = st.lists(st.lists(st.integers(-999, 999), min_size=2, max_size=3), min_size=1, max_size=5)
GEOMETRIES = st.one_of(
    st.fixed_dictionaries({"type": st.just(name), "coordinates": coordinates}, optional={"isEllipse": st.just(True)})
    for name, coordinates in {
        "Point": POSITIONS.map(min),
        "MultiPoint": POSITIONS,
        "LineString": POSITIONS,
        "Polygon": st.lists(POSITIONS, max_size=2),
        "MultiPolygon": st.lists(st.lists(POSITIONS, min_size=1, max_size=2), max_size=2),
    }.items()
)
FEATURES = st.recursive(
    st.fixed_dictionaries({"geometry": GEOMETRIES, "id": st.text('a"\\é[', max_size=90) | st.floats(-1e9, 1e9)}),
    lambda features: st.fixed_dictionaries(
        {"bbox": st.just([0, 0, 0, 0]), "features": st.lists(features, max_size=3)},
        optional={"properties": st.fixed_dictionaries({"childObjects": st.lists(features, max_size=2)})},
    ),
    max_leaves=5,
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(document=FEATURES | st.lists(FEATURES, max_size=2), sort_keys=st.booleans(), indent=st.sampled_from([None, 1]))
def test_geojson_output_is_independent_of_the_buffer_length(tmp_path_factory, document, sort_keys, indent):
    directory = tmp_path_factory.mktemp("points")
    path = write_input(directory, json.dumps(document, sort_keys=sort_keys, indent=indent))
    point_map = PointMap(lambda xy: xy + xy[:, ::-1] ** 2 / 1e5, sample_spacing=100)
    expected_count = write_transformed_points(open_point_file(path), directory / "whole", point_map)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "WINDOW_LENGTH", 40)
        patch.setattr(geojson, "_BATCH_LENGTH", 70)
        assert write_transformed_points(open_point_file(path), directory / "streamed", point_map) == expected_count
    assert json.loads((directory / "streamed").read_bytes()) == json.loads((directory / "whole").read_bytes())


CELL = json.dumps({"geometry": {"type": "Polygon", "coordinates": [[[1.5, 2.5]] * 4]}, "id": "a" * 500})


@pytest.mark.parametrize(
    ("prefix", "item", "suffix"),
    [
        ("x,y,note\n", f"1.5,2.5,{'a' * 500}\n", ""),
        ('{"features": [', CELL + ",", CELL + "]}"),
        ('[{"geometry": null, "properties": {"childObjects": [', CELL + ",", CELL + "]}}]"),
    ],
    ids=["table", "features", "child_objects"],
)
def test_memory_is_independent_of_the_file_size(tmp_path, monkeypatch, prefix, item, suffix):
    monkeypatch.setattr(tables, "_CHUNK_LENGTH", 1 << 14)
    monkeypatch.setattr(json_stream, "WINDOW_LENGTH", 1 << 14)
    monkeypatch.setattr(geojson, "_BATCH_LENGTH", 1 << 14)
    monkeypatch.setattr("drmime.io.text._BLOCK_BYTES", 1 << 14)

    def measure_peak(item_count):
        path = write_input(tmp_path, prefix + item * item_count + suffix)
        tracemalloc.start()
        write_transformed_points(open_point_file(path), tmp_path / "out", PointMap(np.negative))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak(500) > measure_peak(2000) / 1.3


class PolarsLikeTable:
    def __init__(self, **data):
        self._data, self.columns = data, list(data)

    def __getitem__(self, name):
        return self._data[name]


class ArrowLikeTable(PolarsLikeTable):
    def __init__(self, **data):
        self._data, self.column_names, self.columns = data, list(data), list(data.values())


@pytest.mark.parametrize(
    "table",
    [
        XY,
        {"y": [20, -4.25], "name": ["a", "b"], "x": [1.5, 300]},
        {"row": [20, -4.25], "col": [1.5, 300]},
        {"posY": [20, -4.25], "posX": [1.5, 300]},
        {0: [1.5, 300], 1: [20, -4.25]},
        {"centroid-0": [20, -4.25], "centroid-1": [1.5, 300], "area": [1, 1]},
        {"Centroid X px": [2, 300.5], "Centroid Y px": [20.5, -3.75]},
        np.array([(20, 1.5), (-4.25, 300)], dtype=[("Y", "f4"), ("X", "f8")]),
        PolarsLikeTable(y=[20, -4.25], x=[1.5, 300]),
        ArrowLikeTable(y=[20, -4.25], x=[1.5, 300]),
    ],
)
def test_in_memory_table_is_read_by_column_name(table):
    assert convert_points(table).tolist() == XY


def test_in_memory_table_may_have_three_axes():
    assert convert_points({"z": [3], "y": [2], "x": [1]}, 3).tolist() == [[1, 2, 3]]
    assert convert_points({"axis-0": [3], "axis-1": [2], "axis-2": [1]}, 3).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"y": [1], "b": [2]}, "found 'y', 'b'"),
        ({"a": [1], "b": [2], "c": [3]}, "found 'a', 'b', 'c'"),
        ({"x_um": [1], "y_um": [2]}, "is in um"),
        ({"x": ["a"], "y": [2]}, "could not convert"),
        ([[1, 2, 3]], r"must be \(N, 2\)"),
    ],
)
def test_invalid_in_memory_table_is_rejected(table, message):
    with pytest.raises(DrmimeError, match=message):
        convert_points(table)
