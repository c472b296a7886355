"""FIRE's protocol: categories, the success curve and the area under it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

THRESHOLDS = np.arange(1, 26)
"""In pixels."""
CATEGORIES = "SPA"
FAULTY_POINT_NOTE = "The sixth point of P37 is left out, as papers do: it is about 170 px off in FIRE's ground truth."


def is_fire(names: Iterable[str]) -> bool:
    return all(re.fullmatch(rf"[{CATEGORIES}]\d\d", name) for name in names)


def get_faulty_point_index(name: str, count: int) -> int | None:
    """Return the index of the landmark to omit. A list without FIRE's ten points has already been edited."""
    return 5 if (name, count) == ("P37", 10) else None


def compute_metrics(errors: Mapping[str, float]) -> dict[str, Any]:
    """Compute FIRE's metrics from each pair's mean landmark distance in pixels, by name."""
    is_success = np.array(list(errors.values()))[:, None] < THRESHOLDS
    category = np.array([name[0].upper() for name in errors])
    curves = {c: is_success[category == c].mean(axis=0) for c in CATEGORIES if c in category}
    areas = {f"auc_{c}": float(curve.mean()) for c, curve in curves.items()}
    curves = {"threshold_px": THRESHOLDS, "pooled": is_success.mean(axis=0), **curves}
    return {
        "auc": float(is_success.mean()),
        **areas,
        "auc_category_mean": float(np.mean(list(areas.values()))) if areas else None,
        "over_25px": int((~is_success[:, -1]).sum()),
        "success_curve": {key: curve.tolist() for key, curve in curves.items()},
    }
