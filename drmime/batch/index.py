"""Publishes a batch's index page as an owned file."""

from collections.abc import Iterable

from drmime.io.batch_results import INDEX, Row
from drmime.outputs.directory import OutputDirectory


def publish_index(output: OutputDirectory, rows: Iterable[Row]) -> None:
    from drmime.report.index import write_index_page

    with output.stage_files() as staging:
        write_index_page(rows, output.path, staging / INDEX)
        output.publish(staging)
