"""Align the frames of a movie to their averaged template. `engine.py` reads from top to bottom."""

from drmime.registration.movie.engine import align_movie

__all__ = ["align_movie"]
