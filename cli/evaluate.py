"""`drmime evaluate`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

import click

from .translation import translate_message

METRICS = {
    "pairs": ("Pairs scored", "d"),
    "failed": ("  failed", "d"),
    "unreliable": ("  unreliable", "d"),
    "aligned": ("  within 1% of the diagonal", "d"),
    "mean_px": ("Landmark error in px, mean", ".2f"),
    "median_px": ("  median", ".2f"),
    "max_px": ("  worst pair", ".2f"),
    "mean_physical": ("  mean in physical units", ".3g"),
    "naed": ("NAED, mean", ".5f"),
    "naed_sd": ("  standard deviation", ".5f"),
    "mean_median_rtre": ("Median rTRE, mean", ".5f"),
    "median_median_rtre": ("  median", ".5f"),
    "robustness": ("Robustness", ".3f"),
    "dice": ("Dice, mean", ".3f"),
    "min_dice": ("  worst pair", ".3f"),
    "auc": ("FIRE AUC, pooled", ".3f"),
    "auc_S": ("  S", ".3f"),
    "auc_P": ("  P", ".3f"),
    "auc_A": ("  A", ".3f"),
    "auc_category_mean": ("  mean of the categories", ".3f"),
    "over_25px": ("  pairs at 25 px or more", "d"),
}
PAIR_COLUMNS = {
    "name": "s",
    "verdict": "s",
    "before_px": ".2f",
    "mean_px": ".2f",
    "max_px": ".2f",
    "mean_physical": ".3g",
    "naed": ".5f",
    "median_rtre": ".5f",
    "robustness": ".3f",
    "dice": ".3f",
}
TEST_COLUMNS = {"measure": "s", "pairs": "d", "unpaired": "d", "mean_difference": "+.3g", "t": ".2f", "p": ".2g"}
CURVE_THRESHOLDS = (1, 2, 3, 4, 5, 7, 10, 15, 20, 25)


@click.command("evaluate")
@click.argument("directories", nargs=-1, required=True, metavar="DIR...")
@click.option("--json", "as_json", is_flag=True, help="Print every metric as one JSON object.")
@click.option("--pairs", "list_pairs", is_flag=True, help="Also list each pair, largest error first.")
@click.option("--physical", is_flag=True, help="The landmarks are physical coordinates, not pixels.")
def evaluate_batches(directories: tuple[str, ...], as_json: bool, list_pairs: bool, physical: bool) -> None:
    """Score batch results against their landmarks and labels.

    Each DIR was written by `drmime batch`. Several are compared by paired t-tests. A failed pair counts as
    unregistered. NAED is the mean landmark distance after scaling each axis of the fixed image to [0, 1].

    \b
    Examples:
      drmime evaluate results
      drmime evaluate results --json
      drmime evaluate default-results fast-results
    """
    from drmime import evaluation
    from drmime.evaluation.comparison import MEASURES, get_measure_values

    evaluations = [evaluation.evaluate(directory, physical=physical) for directory in directories]
    summaries = [scores.summary() for scores in evaluations]
    for summary in summaries:
        summary["notes"] = [translate_message(click.get_current_context(), note) for note in summary["notes"]]
    # Without a measure that all directories have, `compare` reports that they have no pair in common.
    measures = [measure for measure in MEASURES if all(get_measure_values(each, measure) for each in evaluations)]
    tests = [
        [asdict(evaluation.compare(*compared, measure)) for measure in measures or MEASURES]
        for compared in combinations(evaluations, 2)
    ]
    if as_json:
        combined = {"evaluations": summaries, "comparisons": [test for group in tests for test in group]}
        click.echo(json.dumps(combined if tests else summaries[0], indent=1))
        return

    blocks = [_format_metrics(summaries)]
    for summary in summaries:
        title = f"{summary['label']}: " if tests else ""
        if "success_curve" in summary:
            blocks.append(f"{title}Fraction of pairs with an error under\n{_format_curves(summary['success_curve'])}")
        if list_pairs:
            sorted_pairs = sorted(summary["per_pair"], key=lambda pair: (-pair.get("mean_px", 0), pair.get("dice", 0)))
            columns = {key: spec for key, spec in PAIR_COLUMNS.items() if any(key in pair for pair in sorted_pairs)}
            blocks.append(f"{title}Pairs\n{_format_records(sorted_pairs, columns)}")
        if summary["notes"]:
            blocks.append("\n".join(title + note for note in summary["notes"]))
    for group in tests:
        blocks.append(
            f"Paired t-tests of {group[0]['first']} minus {group[0]['second']}\n{_format_records(group, TEST_COLUMNS)}"
        )
    click.echo("\n\n".join(blocks).encode(errors="replace").decode())  # A directory name may be undecodable.


def _format_metrics(summaries: list[dict[str, Any]]) -> str:
    rows = [
        [title, *(_format_cell(summary.get(key), spec) for summary in summaries)]
        for key, (title, spec) in METRICS.items()
        if any(key in summary for summary in summaries)
    ]
    return _format_table([["", *(summary["label"] for summary in summaries)], *rows])


def _format_curves(curves: dict[str, list[float]]) -> str:
    indices = [curves["threshold_px"].index(threshold) for threshold in CURVE_THRESHOLDS]
    rows = [[name, *(f"{curve[i]:.2f}" for i in indices)] for name, curve in curves.items() if name != "threshold_px"]
    return _format_table([["", *(f"{threshold} px" for threshold in CURVE_THRESHOLDS)], *rows])


def _format_records(records: Sequence[dict[str, Any]], columns: dict[str, str]) -> str:
    return _format_table(
        [list(columns), *([_format_cell(record.get(key), spec) for key, spec in columns.items()] for record in records)]
    )


def _format_cell(value: object, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _format_table(rows: list[list[str]]) -> str:
    """Format plain columns that are never wrapped or truncated."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
