"""How the default holds up on rotated and stretched copies, on unrelated pairings, and with other seeds.

    python benchmarks/robustness.py SET... [--pairings N] [--seed N]

Each SET is a directory with a pairs.csv. Pairs that share no file may still show one specimen, so look at any
unrelated pairing that comes out `ok`.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from known_motions import (
    ALIGNED_ERROR,
    WRONG_ERROR,
    is_same_specimen,
    pair_unrelated,
    read_pairs,
    register_pair,
    rotate_pair,
    stretch_pair,
)

from drmime.backends import count_available_threads


def report_outcomes(title, pairs, seed):
    with ThreadPoolExecutor(count_available_threads()) as pool:
        outcomes = list(pool.map(partial(register_pair, seed=seed), pairs))
    aligned = [outcome for outcome in outcomes if outcome.error < ALIGNED_ERROR]
    wrong = [outcome.name for outcome in outcomes if outcome.is_ok and outcome.error >= WRONG_ERROR]
    false_alarms = sum(not outcome.is_ok for outcome in aligned)
    print(
        f"{title}: {len(aligned)} of {len(outcomes)} aligned, {false_alarms} of them unreliable; wrong but ok: {wrong}"
    )
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--pairings", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    sets, random = [read_pairs(directory) for directory in options.sets], np.random.default_rng(options.seed)
    pairings = pair_unrelated(sets, options.pairings, random)
    report_outcomes("unrelated", [pair for pair in pairings if not is_same_specimen(pair)], options.seed)
    pairs = [pair for group in sets for pair in group]
    outcomes = report_outcomes(f"seed {options.seed}", pairs, options.seed)
    trusted = [pair for pair, each in zip(pairs, outcomes, strict=True) if each.is_ok and each.error < ALIGNED_ERROR]
    for title, alter in (("stretched", stretch_pair), ("rotated, mirrored and rescaled", rotate_pair)):
        report_outcomes(title, [alter(pair, random) for pair in trusted], options.seed)


if __name__ == "__main__":
    main()
