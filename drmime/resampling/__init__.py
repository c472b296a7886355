"""Warping images tile by tile, in bounded memory."""
