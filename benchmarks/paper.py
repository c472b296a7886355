"""Reproduce a table of the DRMIME slides, and an ablation: NAED with paired t-tests.

    pip install ".[benchmark]"
    python benchmarks/paper.py SOURCE -o DIRECTORY

SOURCE is a FIRE directory, an ANHIR cover table or a table of pairs with landmarks. Each row's scores are cached
in DIRECTORY until its pairs or settings change. docs/paper.md describes each row.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import classical
import msgspec
import numpy as np
from accuracy import evaluate_drmime, read_landmark_pairs

import drmime
from drmime.backends import count_available_threads
from drmime.batch.sources import read_source
from drmime.evaluation import Evaluation, compare, fire, score_pair
from drmime.geometry.mapping import project_points
from drmime.io.atomic import write_text

PRESETS = ("default", "paper")
MEASURES = ("NCC", "MMI", "NMI", "JHMI", "MSE")
ABLATIONS = (
    "training.weighting=in_turn",
    "training.weighting=equal",
    "pyramid.mask=false",
    "pyramid.features=tone",
    "search.enabled=false",
    "model=affine",
)
GROUPS = {"drmime": PRESETS + ABLATIONS, "peers": MEASURES}


class CachedRow(msgspec.Struct):
    cache_key: Any
    evaluation: Evaluation


def evaluate_peer(source, measure, size, reference):
    """Score the pairs that the evaluation `reference` has, on the same landmarks."""
    entries = {entry.name: entry for entry in read_source(source).entries}
    score = partial(_score_peer, measure, size, reference.is_fire)
    with ProcessPoolExecutor(count_available_threads(), multiprocessing.get_context("spawn")) as pool:
        scores = list(
            pool.map(score, [entries[drmime_score.name] for drmime_score in reference.scores], reference.scores)
        )
    return replace(reference, scores=scores, notes=())


def _score_peer(measure, size, is_fire, entry, drmime_score):
    try:
        pair = entry.inputs.open()
        fixed_xy, moving_xy = read_landmark_pairs(entry, is_fire)
        for side in (pair.fixed, pair.moving):
            side.overview(size)
    except drmime.DrmimeError:
        return drmime_score  # No method can read the pair, and all score it as unregistered.
    try:
        transformed_xy, verdict = (
            project_points(np.linalg.inv(classical.register_affine(measure, pair, size, green=is_fire)), moving_xy),
            "ok",
        )
    except (RuntimeError, np.linalg.LinAlgError):
        transformed_xy, verdict = moving_xy, "error"
    return score_pair(entry.name, fixed_xy, moving_xy, transformed_xy, pair.fixed.size, verdict=verdict)


def measure_rows(source, directory, rows, size, forced_rows):
    """Each row's evaluation by name. The first row is one of drmime's."""
    entries, evaluations = read_source(source).entries, {}
    files = [[entry.name, *(file.stat().st_size for file in entry.files if file.exists())] for entry in entries]
    for row in rows:
        if row in MEASURES:
            settings, evaluate_row = (
                [size, classical.RIM],
                partial(evaluate_peer, source, row, size, evaluations[rows[0]]),
            )
        else:
            settings = drmime.load_settings(row) if row in PRESETS else drmime.load_settings("default", [row])
            evaluate_row = partial(evaluate_drmime, source, settings)
        path, cache_key = directory / f"{row}.json", msgspec.to_builtins([files, settings])
        cached = (
            msgspec.json.decode(path.read_bytes(), type=CachedRow) if path.exists() and row not in forced_rows else None
        )
        if cached is None or cached.cache_key != cache_key:
            print(f"Running {row} on {len(entries)} pairs", file=sys.stderr, flush=True)
            cached = CachedRow(cache_key, replace(evaluate_row(), label=row))
            write_text(path, msgspec.json.encode(cached).decode())
        evaluations[row] = cached.evaluation
    return evaluations


def format_table(evaluations, rows, references):
    """Markdown, with a column of p-values for each of `references`."""
    lines = []
    for row in (row for row in rows if row in evaluations):
        summary, naed = evaluations[row].summary(), evaluations[row].get_column("naed")
        cells = {"Method": row if row in MEASURES else f"`{row}`"}
        cells["NAED"] = f"{summary['naed']:.4f} ± {summary['naed_sd'] or 0:.4f}"
        for reference in references:
            p = compare(evaluations[row], evaluations[reference]).p
            cells[f"p against `{reference}`"] = "-" if p is None else f"{p:.1e}"
        cells |= {"Median": f"{np.median(naed):.4f}", "Aligned": summary["aligned"], "Failed": summary["failed"]}
        if evaluations[row].is_fire:
            category = np.array([score.name[0] for score in evaluations[row].scores])
            cells |= {name: f"{naed[category == name].mean():.4f}" for name in fire.CATEGORIES if name in category}
            cells["AUC"] = f"{summary['auc']:.3f}"
        lines.append(cells.values())
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (cells, ["---"] * len(cells), *lines))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument("--size", type=int, default=512, help="the peers' longer side in pixels (default: 512)")
    names = {"nargs": "+", "default": [], "metavar": "ROW"}
    parser.add_argument("--again", choices=[*GROUPS, *PRESETS, *MEASURES, *ABLATIONS], **names, help="%(choices)s")
    parser.add_argument("--skip", choices=[*MEASURES, *ABLATIONS], **names, help="peers or ablations to leave out")
    options = parser.parse_args(arguments)
    if options.size < classical.COARSEST_SIDE:
        parser.error(f"--size must be at least {classical.COARSEST_SIDE}")
    forced_rows = {row for name in options.again for row in GROUPS.get(name, [name])}
    rows = [row for row in PRESETS + MEASURES + ABLATIONS if row not in options.skip]
    try:
        evaluations = measure_rows(options.source, options.output, rows, options.size, forced_rows)
    except drmime.DrmimeError as error:
        raise SystemExit(f"Error: {error}") from None
    print(f"{len(evaluations['default'].scores)} pairs; the peers at {options.size} px.", *evaluations["default"].notes)
    print(
        "",
        format_table(evaluations, PRESETS + MEASURES, PRESETS),
        "",
        format_table(evaluations, ("default", *ABLATIONS), ["default"]),
        sep="\n",
    )


if __name__ == "__main__":
    main()
