"""Rectangles of pixels."""

Box = tuple[int, int, int, int]
"""Left, top, right and bottom in full-size pixels; right and bottom are excluded."""
