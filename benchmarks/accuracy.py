"""Score drmime and its peers against the landmarks of data sets, and print a Markdown table.

    python benchmarks/accuracy.py DATA_SET... [--method drmime sift elastix sift_elastix]

DATA_SET is a directory with a pairs.csv (name, fixed, moving, fixed_points, moving_points), or any other source of
`drmime batch` that has landmarks. The peers need `pip install ".[benchmark]"`. docs/performance.md defines the scores.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import drmime
from drmime.batch.sources import read_source
from drmime.evaluation import Evaluation, evaluate, fire, score_pair

METHODS = ("drmime", "sift", "elastix", "sift_elastix")
WRONG_DIAGONAL_FRACTION = 0.02
"""The mean error from which a result is wrong. FIRE's limit is the last threshold of its success curve."""
COLUMNS = {
    "data_set": ("Set", "s"),
    "method": ("Method", "s"),
    "pairs": ("Pairs", "d"),
    "aligned": ("Aligned", "d"),
    "failed": ("Failed", "d"),
    "median_px": ("Median error, px", ".1f"),
    "mean_median_rtre": ("rTRE", ".4f"),
    "auc": ("AUC", ".3f"),
    **{f"auc_{category}": (category, ".3f") for category in fire.CATEGORIES},
    "wrong_but_ok": ("Wrong but `ok`", "d"),
    "false_alarms": ("False alarms", "d"),
}


def evaluate_drmime(source, settings):
    """Register every pair of `source` in one batch, and score the saved transforms."""
    with tempfile.TemporaryDirectory() as output_directory:
        drmime.register_batch(source, output_directory, settings, outputs=drmime.Outputs(images=False))
        return evaluate(output_directory)


def read_landmark_pairs(entry, is_fire):
    """Return the fixed and moving (N, 2) landmarks that `drmime evaluate` scores, or None if an image has none."""
    sides = [entry.read_landmarks(side) for side in ("fixed", "moving")]
    if any(side is None for side in sides):
        return None
    count = min(len(side.xy) for side in sides)
    landmarks = np.stack([side.xy[:count] for side in sides])
    faulty_index = fire.get_faulty_point_index(entry.name, count) if is_fire else None
    return landmarks if faulty_index is None else np.delete(landmarks, faulty_index, axis=1)


def count_verdict_errors(evaluation, get_fixed_size):
    """Count `ok` results whose error is at least the limit, and `unreliable` ones whose error is under half of it."""
    wrong_count = false_alarm_count = 0
    for score in evaluation.scores:
        if score.verdict == "error":
            continue
        if evaluation.is_fire:
            limit = fire.THRESHOLDS[-1]
        else:
            limit = WRONG_DIAGONAL_FRACTION * np.hypot(*get_fixed_size(score.name))
        wrong_count += bool(score.verdict == "ok" and score.mean_px >= limit)
        false_alarm_count += bool(score.verdict == "unreliable" and score.mean_px < limit / 2)
    return {"wrong_but_ok": wrong_count, "false_alarms": false_alarm_count}


def score_drmime(source, settings):
    entries = {entry.name: entry for entry in read_source(source).entries}
    evaluation = evaluate_drmime(source, settings)
    return evaluation.summary() | count_verdict_errors(evaluation, lambda name: entries[name].inputs.open().fixed.size)


def score_peer(source, peer):
    """elastix has no inverse, so errors are measured in the moving image. An aborted pair counts as unregistered."""
    from peers import PEERS, read_image

    entries, scores, durations = read_source(source).entries, [], []
    is_fire = fire.is_fire(entry.name for entry in entries)
    for entry in entries:
        if (landmarks := read_landmark_pairs(entry, is_fire)) is None:
            continue
        fixed_xy, moving_xy = landmarks
        start = time.perf_counter()
        fixed, moving = read_image(entry.inputs.fixed), read_image(entry.inputs.moving)
        transformed_xy, verdict = fixed_xy, "error"
        with suppress(RuntimeError):
            transformed_xy, verdict = PEERS[peer](fixed, moving).to_moving(fixed_xy), "ok"
        durations.append(time.perf_counter() - start)
        scores.append(score_pair(entry.name, moving_xy, fixed_xy, transformed_xy, moving.shape[1::-1], verdict=verdict))
    if not scores:
        raise drmime.DrmimeError(f"{source}: no pair has landmarks in both images")
    return Evaluation(peer, scores, is_fire).summary() | {"median_seconds": statistics.median(durations)}


def format_table(results):
    """Columns that no result has are omitted."""
    keys = [key for key in COLUMNS if any(key in result for result in results)]
    rows = [[format(result[key], COLUMNS[key][1]) if key in result else "-" for key in keys] for result in results]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in ([COLUMNS[key][0] for key in keys], ["---"] * len(keys), *rows)
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_sets", nargs="+", type=Path, metavar="DATA_SET")
    parser.add_argument("--method", nargs="+", choices=METHODS, default=["drmime"], help="default: drmime")
    parser.add_argument("-c", "--config", default="default", help="drmime's preset or settings file")
    parser.add_argument("--json", action="store_true", help="print every score, also of each pair, as JSON")
    options = parser.parse_args(arguments)
    results = []
    try:
        settings = drmime.load_settings(options.config)
        sources = {path: path / "pairs.csv" if (path / "pairs.csv").is_file() else path for path in options.data_sets}
        for source in sources.values():  # Reject a bad path before the first set is registered.
            read_source(source)
        for data_set, source in sources.items():
            for method in options.method:
                scores = score_drmime(source, settings) if method == "drmime" else score_peer(source, method)
                results.append(scores | {"data_set": str(data_set), "method": method})
    except (drmime.DrmimeError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
    except ModuleNotFoundError as error:
        raise SystemExit(f'Error: {error}; run pip install ".[benchmark]"') from None
    print(json.dumps(results) if options.json else format_table(results))


if __name__ == "__main__":
    main()
