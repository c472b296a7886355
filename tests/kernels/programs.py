"""Running small test kernels on any back end."""

import inspect
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from drmime.backends.base import Launch
from drmime.cpab.integration import download_rows, pad_rows
from drmime.kernels.lanes import device_function, pad_count
from drmime.kernels.sampling import FEATURE_UNIT, PLANE


class Table(NamedTuple):
    """Rows of inputs and of outputs, with a column for each case."""

    inputs: Any
    outputs: Any
    length: int
    memory: Any


def define_kernel(function):
    """A kernel whose compiled form is cached under a name that changes with the test's source."""
    source = Path(inspect.getfile(function)).read_bytes() + Path(__file__).read_bytes()
    function.__name__ += f"_{zlib.crc32(source):x}"
    return device_function(function)


@device_function
def load_input(group, table, row, i):
    return group.load(table.inputs, row * table.length + i)


@device_function
def store_outputs(group, table, i, values):
    index = i
    for value in values:
        group.store(table.outputs, index, value)
        index += table.length


def run_table_kernel(backend, function, inputs, outputs, dtype=np.float32, memory=None):
    """The (outputs, N) results of a kernel on (rows, N) inputs."""
    count = np.shape(inputs)[1]
    memory = backend.upload(np.zeros(1, dtype) if memory is None else memory)
    results = backend.zeros(outputs * pad_count(count), dtype)
    table = Table(backend.upload(pad_rows(np.asarray(inputs), dtype)), results, pad_count(count), memory)
    backend.run(Launch(function, 1), table)
    return download_rows(backend, results, (outputs, count))


def pack_features(weights, features):
    """Sampling weights and (3, [slices,] rows, columns) features as words."""
    levels = np.clip(np.rint(128 + FEATURE_UNIT * np.asarray(features)), 0, 255)
    return np.stack([np.broadcast_to(weights, levels.shape[1:]), *levels], axis=-1).astype(np.uint8).view("<i4")[..., 0]


def unpack_features(words):
    levels = np.moveaxis(words[..., None].copy().view(np.uint8), -1, 0)
    return levels[0], (levels[1:] - 128.0) / FEATURE_UNIT


def plane_table(planes):
    """Planes of words as one flat array and its table."""
    rows = [pad_rows(np.pad(plane.reshape(-1, plane.shape[-1]), ((0, 0), (0, 1))), np.int32) for plane in planes]
    table = np.zeros(len(planes), PLANE)
    table["slices"], table["rows"], table["columns"] = np.transpose([(1, *plane.shape)[-3:] for plane in planes])
    starts = np.cumsum([0, *(plane.size for plane in rows)])
    table["first"], table["word_stride"] = starts[:-1], starts[-1]
    table["pitch"] = [plane.shape[1] for plane in rows]
    return np.concatenate(rows, axis=None), table
