"""Per-point maths, written once for every back end."""
