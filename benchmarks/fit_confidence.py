"""Fit the logistic model behind `confidence`, and validate it on kinds of image that it was not fitted on.

    python benchmarks/fit_confidence.py SET... --outcomes outcomes.jsonl [--volumes] [--write]

Each SET is a directory with a pairs.csv, and is one kind of image. Its pairs are registered as they are, stretched and
reduced, and its images are also paired with unrelated ones. A map is right if its landmarks are within 2% of the
diagonal. Registrations are kept in `--outcomes`, so an interrupted run resumes. With `--volumes` the sets hold volumes,
and `known_volume_motions.py` makes the cases.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import known_volume_motions
import numpy as np
from known_motions import (
    ALIGNED_ERROR,
    WRONG_ERROR,
    Outcome,
    is_same_specimen,
    pair_unrelated,
    read_pairs,
    register_pair,
    shrink_pair,
    stretch_pair,
)
from sklearn.linear_model import LogisticRegression

from drmime.backends import count_available_threads
from drmime.registration.confidence import compute_features

ALTERED_PER_SET = 6
WRONG_WEIGHT = 3.0
"""Hard pairs are rare among the real ones, so a wrong map counts as this many."""


def list_cases(sets, unrelated_count):
    random, cases = np.random.default_rng(0), [pair for group in sets for pair in group]
    for group in sets:
        for alter in (stretch_pair, shrink_pair):
            cases += [alter(group[index], random) for index in random.permutation(len(group))[:ALTERED_PER_SET]]
    unrelated = pair_unrelated(sets, unrelated_count, random)
    cases += [shrink_pair(pair, random) if index % 4 == 3 else pair for index, pair in enumerate(unrelated)]
    return [cases[index] for index in random.permutation(len(cases)) if not is_same_specimen(cases[index])]


def collect_outcomes(cases, register, path):
    outcomes = [Outcome(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    finished = {(outcome.name, outcome.kind) for outcome in outcomes}
    with ThreadPoolExecutor(count_available_threads()) as pool, open(path, "a", buffering=1) as file:
        for outcome in pool.map(register, [case for case in cases if (case.name, case.kind) not in finished]):
            outcomes.append(outcome)
            print(json.dumps(outcome), file=file)
    requested = {(case.name, case.kind) for case in cases}
    return [outcome for outcome in outcomes if (outcome.name, outcome.kind) in requested]


def fit_model(features, is_right):
    model = LogisticRegression(alpha=0.1, class_weight={False: WRONG_WEIGHT, True: 1}, max_iter=10_000)
    model.fit(features[:, 1:], is_right)
    return np.concatenate([model.intercept_, model.coef_[0]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--outcomes", type=Path, required=True)
    parser.add_argument("--unrelated", type=int, default=160)
    parser.add_argument("--volumes", action="store_true")
    parser.add_argument("--write", action="store_true", help="replace the package's coefficients")
    options = parser.parse_args()
    if options.volumes:
        cases, register = (
            known_volume_motions.list_cases(options.sets, options.unrelated),
            known_volume_motions.register_pair,
        )
    else:
        cases, register = (
            list_cases([read_pairs(directory) for directory in options.sets], options.unrelated),
            register_pair,
        )
    outcomes = [
        outcome for outcome in collect_outcomes(cases, register, options.outcomes) if "margin" in outcome.evidence
    ]
    names = list(compute_features(outcomes[0].evidence))
    features = np.array([list(compute_features(outcome.evidence).values()) for outcome in outcomes])
    errors, kinds = np.array([o.error for o in outcomes]), np.array([o.kind for o in outcomes])
    is_right, probabilities = errors < WRONG_ERROR, np.zeros(len(outcomes))
    for kind in set(kinds):
        logits = features[kinds == kind] @ fit_model(features[kinds != kind], is_right[kinds != kind])
        probabilities[kinds == kind] = 1 / (1 + np.exp(-logits))

    print(f"{len(outcomes)} registrations, {is_right.sum()} right. Each kind is scored by a fit to the others.")
    for low, high in ((0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1.01)):
        chosen = (probabilities >= low) & (probabilities < high)
        print(f"probability {low} to {min(high, 1)}: {is_right[chosen].sum()} right of {chosen.sum()}")
    print(f"Brier score {np.mean((probabilities - is_right) ** 2):.3f}")
    print(f"{((probabilities < 0.5) & (errors < ALIGNED_ERROR)).sum()} aligned under 0.5; wrong from 0.5 on:")
    for index in np.flatnonzero((probabilities >= 0.5) & ~is_right):
        print(f"  {probabilities[index]:.2f} {outcomes[index].kind} {outcomes[index].name}")
    coefficients = dict(zip(names, fit_model(features, is_right).round(3).tolist(), strict=True))
    print(coefficients)
    if options.write:
        path = resources.files("drmime.registration") / f"confidence_{2 + options.volumes}d.json"
        path.write_text(json.dumps(coefficients, indent=2) + "\n")


if __name__ == "__main__":
    main()
