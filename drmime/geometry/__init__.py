"""Image grids, and the maps between their coordinates."""
