"""Whether a transform can be trusted."""

from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    UNRELIABLE = "unreliable"
