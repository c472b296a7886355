"""Loops, launches and memory for each device."""

from drmime.backends.base import Backend
from drmime.backends.selection import describe_devices, select_backend
from drmime.backends.threads import count_available_threads

__all__ = ["Backend", "count_available_threads", "describe_devices", "select_backend"]
