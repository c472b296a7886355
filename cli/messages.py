"""Shows the library's log."""

import logging
import re
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import click

from .common import print_message
from .translation import translate_message

_MAX_REPEAT_COUNT = 3


class MessageHandler(logging.Handler):
    """Looks up standard error for each record, because a progress bar replaces the stream."""

    def __init__(self, context: click.Context) -> None:
        super().__init__()
        self._context = context  # click's current context is not visible to worker threads.

    def emit(self, record: logging.LogRecord) -> None:
        print_message(translate_message(self._context, record.getMessage()))


class RepeatFilter(logging.Filter):
    """Passes the first few distinct INFO messages of each kind, and counts the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self.shown: dict[Hashable, list[str]] = {}
        self.omitted_counts: Counter[Hashable] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno > logging.INFO:
            return True
        # The template's words and arguments such as "nearest" distinguish kinds; file names and numbers do not.
        keywords = [value for value in record.args or () if isinstance(value, str) and value.isalpha()]
        template_words = re.findall("[a-z]+", str(record.msg)) if record.args else []
        kind, message = (record.pathname, record.lineno, *template_words, *keywords), record.getMessage()
        with self._lock:
            shown = self.shown.setdefault(kind, [])
            if message in shown or len(shown) == _MAX_REPEAT_COUNT:
                self.omitted_counts[kind] += 1
                return False
            shown.append(message)
            return True


@contextmanager
def limit_repeated_messages() -> Iterator[None]:
    """Keep per-pair messages from flooding a batch's output, and report afterwards how many were omitted."""
    logger, repeat_filter = logging.getLogger("drmime"), RepeatFilter()
    logger.addFilter(repeat_filter)
    try:
        yield
    finally:
        logger.removeFilter(repeat_filter)
    for kind, omitted_count in repeat_filter.omitted_counts.items():
        logger.info("%d more message(s) like: %s", omitted_count, repeat_filter.shown[kind][0])


def configure_logging(context: click.Context) -> None:
    logger = logging.getLogger("drmime")
    logger.handlers = [MessageHandler(context)]
    logger.setLevel(logging.INFO)
    # Dask logs tracebacks when it loses its scheduler, which the library reports in one line.
    logging.getLogger("distributed.client").disabled = True
