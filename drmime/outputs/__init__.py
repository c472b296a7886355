"""Output directories: locking, staging, the record of owned files, and publication."""
