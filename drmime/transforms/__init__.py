"""The transform that users keep: its operations, its file and its exports."""
