"""Settings, presets and settings files."""
