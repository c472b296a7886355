"""HTML pages for visual inspection: a pair's report and a batch's index."""

from drmime.report.index import write_index
from drmime.report.page import write_report

__all__ = ["write_index", "write_report"]
