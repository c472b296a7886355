"""Batch registration: sources, scheduling, resuming and the output directory."""
