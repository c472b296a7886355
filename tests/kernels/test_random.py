import numpy as np
from programs import define_kernel, load_input, run_table_kernel, store_outputs
from scipy import stats

from drmime.kernels.lanes import to_float, to_int
from drmime.kernels.random import hash_counter, make_uniform_pair


@define_kernel
def hash_counters(group, task, scratch, table):
    for i in group.each(table.length):
        bits = hash_counter((to_int(load_input(group, table, 0, i)) << 16) + to_int(load_input(group, table, 1, i)))
        store_outputs(group, table, i, (to_float(bits >> 16), to_float(bits & 0xFFFF), *make_uniform_pair(bits)))


def draw_numbers(backend, counters):
    high, low, u, v = run_table_kernel(backend, hash_counters, np.divmod(counters, 1 << 16), 4)
    return high.astype(np.int64) << 16 | low.astype(np.int64), u, v


def test_every_back_end_matches_python_integer_arithmetic(backend):
    counters = np.append(np.random.default_rng(0).integers(0, 2**32, 300), [0, 2**31 - 1, 2**31, 2**32 - 1])
    assert draw_numbers(backend, counters)[0].tolist() == [hash_counter(counter) for counter in counters.tolist()]


def test_consecutive_counters_give_independent_uniform_numbers(backend, sized):
    bits, u, v = draw_numbers(backend, 12345 + np.arange(sized(100_000, 3000)))
    assert len(set(bits)) == len(bits)
    assert 0 < min(u.min(), v.min()) < max(u.max(), v.max()) < 1
    for pair in ((u, v), (u[1:], u[:-1]), (v[1:], v[:-1]), (u[1:], v[:-1]), (u[32:], u[:-32])):
        counts = np.histogram2d(*pair, bins=8, range=[(0, 1)] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-4


def test_each_bit_of_the_counter_changes_half_of_the_result(backend):
    counters = np.random.default_rng(0).integers(0, 2**32, 100)
    flipped = counters ^ 1 << np.arange(32)[:, None]
    changes = draw_numbers(backend, flipped.ravel())[0].reshape(32, -1) ^ draw_numbers(backend, counters)[0]
    np.testing.assert_allclose(np.bitwise_count(changes).mean(axis=1), 16, atol=1.2)
