"""Whole-process peers for the commands that convert files.

python benchmarks/file_peers.py {tiff,csv,geojson} INPUT OUTPUT
"""

import json
import os
import sys


def copy_tiff(source, destination):
    """Decode each page, and write it with the codec and tiles of a large warped.tif, but without a pyramid."""
    import tifffile

    codec = {"compression": "zlib", "compressionargs": {"level": 1}, "predictor": True, "tile": (512, 512)}
    with tifffile.TiffFile(source) as reader, tifffile.TiffWriter(destination, bigtiff=True) as writer:
        for page in reader.pages:
            writer.write(page.asarray(maxworkers=os.process_cpu_count()), maxworkers=os.process_cpu_count(), **codec)


def copy_csv(source, destination):
    import pandas as pd

    pd.read_csv(source).to_csv(destination, index=False)


def copy_geojson(source, destination):
    with open(source) as reader, open(destination, "w") as writer:
        writer.write(json.dumps(json.load(reader)))


if __name__ == "__main__":
    {"tiff": copy_tiff, "csv": copy_csv, "geojson": copy_geojson}[sys.argv[1]](*sys.argv[2:])
