import re

import numba
import numpy as np
import pytest
from programs import Table, define_kernel, load_input, run_table_kernel, store_outputs

from drmime.backends import select_backend, vectors  # noqa: F401
from drmime.backends.base import Launch
from drmime.backends.cpu import compile_task_loop
from drmime.cpab.space import CPAB
from drmime.kernels import lanes
from drmime.kernels.lanes import F, clamp, gather, maximum, minimum, to_float, to_int, where


@define_kernel
def apply_float_operations(group, task, scratch, table):
    for i in group.each(table.length):
        a, b = load_input(group, table, 0, i), load_input(group, table, 1, i)
        selected = where((a < b) & (a >= F(-1)) | (b == F(2)), a, F(7)), minimum(a, b), maximum(a, b)
        rounded = to_float(to_int(b)), to_float(group.indices(i)), clamp(a, F(-1), F(1))
        store_outputs(
            group, table, i, (a + b, F(2) - a, a * b, a / b, -a, abs(a), lanes.sqrt(abs(a)), *selected, *rounded)
        )


@define_kernel
def apply_integer_operations(group, task, scratch, table):
    for i in group.each(table.length):
        a, b = to_int(load_input(group, table, 0, i)), to_int(load_input(group, table, 1, i))
        halved = lanes.bits_of_float(lanes.float_from_bits(a + 0x3F800000) * F(0.5))
        word = lanes.gather_bytes(table.memory, b)
        bits = a & b, a | b, a ^ b, a << 3, a >> 2, word >> 24, word & 0xFFFFFF, to_int(gather(table.memory, b))
        store_outputs(group, table, i, (a + b, a - b, a * b, where(a > b, a, b), halved, *bits))


@define_kernel
def evaluate_exponential(group, task, scratch, table):
    for i in group.each(table.length):
        store_outputs(group, table, i, (lanes.exp(load_input(group, table, 0, i)),))


@define_kernel
def accumulate_histogram(group, task, scratch, table):
    for i in group.each(table.length):
        group.add(table.outputs, to_int(load_input(group, table, 0, i)), load_input(group, table, 1, i))


@define_kernel
def sum_rows(group, task, scratch, table):
    """Each member reads what the others stored in scratch."""
    for i in group.each(table.length):
        group.store(scratch, i, load_input(group, table, task, i))
    group.sync()
    for _ in group.each_single(1):
        total = F(0)
        for i in range(0, table.length, group.lanes()):
            total += lanes.sum_lanes(group.load(scratch, i))
        table.outputs[task] = total


def test_float_operations_agree_with_numpy(backend):
    a, b = np.random.default_rng(0).normal(0, 3, (2, 304)).astype(np.float32)
    a[0], b[1] = np.nan, 2
    selected = np.where((a < b) & (a >= -1) | (b == 2), a, 7), np.fmin(a, b), np.fmax(a, b)
    rounded = np.trunc(b), np.arange(304), np.clip(np.nan_to_num(a, nan=-1), -1, 1)
    expected = a + b, 2 - a, a * b, a / b, -a, abs(a), np.sqrt(abs(a)), *selected, *rounded
    np.testing.assert_allclose(
        run_table_kernel(backend, apply_float_operations, [a, b], len(expected)), expected, rtol=1e-6
    )


def test_integer_operations_agree_with_numpy(backend):
    random = np.random.default_rng(0)
    (a, b), memory = random.integers(0, 1000, (2, 300)), random.integers(0, 256, 1003, np.uint8)
    low = memory[b[:, None] + np.arange(3)] @ 256 ** np.arange(3)
    bits = a & b, a | b, a ^ b, a << 3, a >> 2, memory[b + 3], low, memory[b]
    expected = a + b, a - b, a * b, np.maximum(a, b), a + 0x3F000000, *bits
    np.testing.assert_array_equal(
        run_table_kernel(backend, apply_integer_operations, [a, b], len(expected), np.int32, memory), expected
    )


def test_exponential_has_four_digits_and_saturates(backend):
    x = np.linspace(-40, 40, 321)
    actual = run_table_kernel(backend, evaluate_exponential, [x], 1)[0]
    np.testing.assert_allclose(actual[abs(x) < 15], np.exp(x[abs(x) < 15]), rtol=2e-5)
    np.testing.assert_allclose(actual, np.exp(np.clip(x, -30, 30)), rtol=2e-3)


def test_scatter_add_accumulates_duplicate_indices(backend):
    indices, addends = np.random.default_rng(0).integers(0, 5, (2, 700))
    actual = run_table_kernel(backend, accumulate_histogram, [indices, addends], 1)[0]
    np.testing.assert_array_equal(actual, np.bincount(indices, addends, 700))


@pytest.mark.parametrize("length", [48, 13008], ids=["small", "beyond shared memory"])
def test_each_work_group_has_private_scratch(backend, length):
    rows = np.random.default_rng(0).integers(0, 100, (5, length)).astype(np.float32)
    table = Table(backend.upload(rows), backend.empty(5, np.float32), length, backend.zeros(1, np.float32))
    backend.run(Launch(sum_rows, 5, length), table)
    np.testing.assert_array_equal(backend.download(table.outputs), rows.sum(axis=1))


def test_cpu_assembly_is_vectorised(monkeypatch):
    cpu, launches = select_backend("cpu"), []
    monkeypatch.setattr(cpu, "run", lambda launch, work: launches.append((launch.kernel, work)))
    CPAB(1, 1).warp(np.zeros((1, 1, 4, 4), np.float32), np.zeros((1, 10), np.float32), device=cpu)
    assert launches
    for launched, work in launches:
        # The kernel cache has no assembly.
        loop = numba.njit(compile_task_loop(launched).function, error_model="numpy")
        loop(0, 0, np.zeros(1, np.float32), work)
        assembly = loop.inspect_asm(loop.signatures[0])
        packed = re.findall(r"(?:mul|fn?m(?:add|sub)\d+)ps|(?:fmul|fmla)(?:\.4s|\s+v)", assembly)
        single = re.findall(r"(?:mul|fn?m(?:add|sub)\d+)ss|(?:fmul|fmadd)\s+s", assembly)
        assert len(packed) > 3 * len(single)
