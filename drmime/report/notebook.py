"""A pair's report as the output of a notebook cell."""

import html
import tempfile
from pathlib import Path

from drmime.errors import DrmimeError
from drmime.io.batch_results import REPORT
from drmime.registration.result import PairResult
from drmime.report.page import write_report


def render_report_frame(result: PairResult) -> str:
    """Return the report in a sandboxed iframe, so that its styles and scripts cannot reach the notebook.

    If the images cannot be read any more, return the verdict and that error as text.
    """
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, REPORT)
        try:
            write_report(result, path)
        except DrmimeError as error:
            return (
                f"<p>{html.escape(f'{result.verdict}: {result.reason}')}</p><p>No report: {html.escape(str(error))}</p>"
            )
        page = path.read_text(encoding="utf-8")
    return (
        f'<iframe title="Registration report" sandbox="allow-scripts allow-downloads" srcdoc="{html.escape(page)}" '
        'style="width: 100%; height: 800px; border: 0"></iframe>'
    )
