"""Rows of the speed benchmark that time commands on large files, beside a copy of the same file."""

import json
import shutil

from harness import DRMIME, call_in_subprocess, print_row, print_slowdown, print_speedup, run_command, run_script

_CHANNEL_SIDE = 8000


def measure_channels(benchmark):
    """`drmime register` on 40 channels (quick: 4) of 8,000 px in 16 bits; it needs 16 GB of disk space"""
    pair, channel_count = benchmark.select_pairs("fire")[0], 4 if benchmark.quick else 40
    fixed, moving = (
        call_in_subprocess(_write_channels, pair[side], count, benchmark.make_directory())
        for side, count in (("fixed", 1), ("moving", channel_count))
    )
    directory = benchmark.make_directory()
    result = run_command(DRMIME, "register", fixed, moving, "--moving-channel", "0", "-o", directory)
    shutil.rmtree(directory)
    peer = run_script("file_peers.py", "tiff", moving, benchmark.make_directory() / "copy.tif")
    print_slowdown(f"{channel_count} channels", result.seconds, "tifffile's copy", peer.seconds, 1.5)
    print_row("peak memory", f"{result.megabytes:.0f} MB; tifffile {peer.megabytes:.0f} MB")


def measure_point_files(benchmark):
    """`drmime points` on a million rows or GeoJSON vertices, whole process, beside a read and write"""
    pair, directory = benchmark.select_pairs("fire")[0], benchmark.make_directory()
    run_command(DRMIME, "register", pair["fixed"], pair["moving"], "--no-images", "-o", directory)
    for suffix, write_points, peer_name in (("csv", _write_table, "pandas"), ("geojson", _write_polygons, "json")):
        results = {}
        for count in (100_000, 1_000_000):
            source, output = (benchmark.make_directory() / f"points.{suffix}" for _ in range(2))
            call_in_subprocess(write_points, source, count)
            arguments = directory / "transform.json", source, "--from", "moving", "-o", output
            results[count] = run_command(DRMIME, "points", *arguments)
        peer = run_script("file_peers.py", suffix, source, output)
        print_speedup(suffix, results[count].seconds, peer_name, peer.seconds, 1)
        print_row("peak memory", "; ".join(f"{count:,}: {run.megabytes:.0f} MB" for count, run in results.items()))


def _write_channels(photograph, channel_count, directory):
    """The enlarged green channel with a camera's noise, so that it compresses as a micrograph does."""
    import cv2
    import numpy as np
    import tifffile

    shape, path = (_CHANNEL_SIDE, _CHANNEL_SIDE), directory / "channels.ome.tif"
    plane = cv2.resize(cv2.imread(str(photograph))[..., 1].astype(np.uint16) * 16, shape)
    plane += np.random.default_rng(0).integers(0, 16, shape, np.uint16)
    starts = range(0, _CHANNEL_SIDE, 512)
    tiles = (plane[y : y + 512, x : x + 512] for _ in range(channel_count) for y in starts for x in starts)
    codec = {"compression": "zlib", "compressionargs": {"level": 1}, "predictor": True, "tile": (512, 512)}
    tifffile.imwrite(
        path, tiles, shape=(channel_count, *shape), dtype=np.uint16, bigtiff=True, metadata={"axes": "CYX"}, **codec
    )
    return path


def _write_table(path, row_count):
    import numpy as np
    import pandas as pd

    x, y, area = np.random.default_rng(0).uniform(0, 2900, (3, row_count)).round(3)
    pd.DataFrame({"label": np.arange(row_count), "x": x, "y": y, "area": area}).to_csv(path, index=False)


def _write_polygons(path, vertex_count):
    """Cell outlines of 20 vertices."""
    import numpy as np

    angles = np.linspace(0, 2 * np.pi, 20)
    centres = np.random.default_rng(0).uniform(0, 2900, (vertex_count // len(angles), 1, 2))
    rings = (centres + 5 * np.stack([np.cos(angles), np.sin(angles)], axis=1)).round(2).tolist()
    features = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {"label": label}}
        for label, ring in enumerate(rings)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
