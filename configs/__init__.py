"""The settings presets."""
