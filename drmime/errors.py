"""The exceptions that are reported to users without a traceback."""


class DrmimeError(Exception):
    """Bad input, a failed write or an unusable device. The message is one line that names the input and the cause."""


class ArgumentError(DrmimeError, ValueError):
    """An array of the wrong shape, or another bad argument to a numerical function."""
