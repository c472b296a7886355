"""The registration method. `pairwise.py` reads from top to bottom."""
