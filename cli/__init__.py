"""The `drmime` command: parses, calls and prints."""
