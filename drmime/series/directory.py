"""Registers a series into an output directory. The outputs are written while later frames are still being aligned."""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from drmime.backends import Backend
from drmime.geometry.grid import ImageGrid
from drmime.io.atomic import translate_os_errors, write_bytes
from drmime.io.batch_results import REPORT, RESULTS, encode_csv
from drmime.io.image import is_large
from drmime.io.opening import open_image
from drmime.io.writing import check_image_output, write_image
from drmime.outputs.directory import lock_directory
from drmime.outputs.pair import VALID, Outputs
from drmime.report.series import PreviewCollector, summarize_image, tabulate_summaries, write_series_report
from drmime.series.alignment import SeriesJob, iterate_alignments
from drmime.series.checkpoint import AlignmentLog, RunCancelled, open_checkpoint, remove_checkpoint
from drmime.series.inputs import SERIES_AXES, SeriesImage
from drmime.series.layout import OutputLayout, plan_layout
from drmime.series.resampling import AlignedSeries, crop_series, widen_series
from drmime.transforms.series import Series
from drmime.transforms.series_serialization import MANIFEST, TRANSFORMS, AlignmentFile, write_manifest

log = logging.getLogger("drmime")

ALIGNED = "aligned.ome.tif"
ALIGNED_NIFTI = "aligned.nii.gz"
OUTPUT_NAMES = (MANIFEST, TRANSFORMS, RESULTS, REPORT, VALID, ALIGNED, ALIGNED_NIFTI)


def list_output_names(outputs: Outputs, grid: ImageGrid) -> list[str]:
    """Medical volumes also get a NIfTI file, because OME-TIFF holds no origin or direction."""
    is_medical = grid.dimension == 3 and grid.unit == "mm"
    images = [ALIGNED] + [ALIGNED_NIFTI] * is_medical + [VALID] * outputs.valid_mask + [REPORT] * outputs.report
    return images * outputs.images + [RESULTS, TRANSFORMS, MANIFEST]


def register_into_directory(job: SeriesJob, path: Path, outputs: Outputs, *, crop: bool, overwrite: bool) -> Series:
    """If anything fails, the visible files of `path` stay as they were, and a checkpoint keeps the finished work."""
    layout = plan_layout(job.images, job.kind) if outputs.images else None
    with lock_directory(path, "series") as output, output.stage_files() as staging:
        output.check_names(OUTPUT_NAMES, overwrite=overwrite, inputs=job.snapshot.paths)
        if layout:
            check_image_output(
                replace(layout.header, grid=job.reference_image.header.grid), path / ALIGNED, jpeg=outputs.jpeg
            )
        backend = job.select_backend()
        parameters = job.kind, job.reference, job.settings, job.seed, job.device, backend.name
        checkpoint = open_checkpoint(path, job.images, parameters)
        try:
            with job.snapshot.verify_on_exit():
                alignments = AlignmentLog(checkpoint, len(job.images))
                run = _Run(job, backend, alignments, layout, outputs, crop, staging)
                series = run.write_outputs(checkpoint)
        finally:
            if not any(file.stat().st_size for file in checkpoint.glob("*")):
                remove_checkpoint(path)
        output.publish(staging, superseded=OUTPUT_NAMES, marker=MANIFEST, sources={})
        remove_checkpoint(path)
    return replace(series, alignments=AlignmentFile(path / TRANSFORMS, alignments.spans))


def _set_depth(image: SeriesImage, depth: int) -> SeriesImage:
    """Only the `header` of the result is valid."""
    counts = (depth if axis == "Z" else count for axis, count in zip(image.axes, image.counts, strict=True))
    return replace(image, counts=tuple(counts))


@dataclass(frozen=True)
class _Run:
    job: SeriesJob
    backend: Backend
    alignments: AlignmentLog
    layout: OutputLayout | None
    outputs: Outputs
    crop: bool
    staging: Path

    def write_outputs(self, checkpoint: Path) -> Series:
        """Run the engine on this thread, and write the images and the summaries on two others."""
        job, alignments = self.job, self.alignments
        series = job.create_series(alignments, self.backend)
        if first := len(alignments.spans):
            log.info("Resuming: %d of %d images are aligned.", first, len(series))
        with ThreadPoolExecutor(2, thread_name_prefix="drmime-series") as pool:
            futures = [
                pool.submit(self._run_task, task, series) for task in (self._write_images, self._write_summaries)
            ]
            try:
                for alignment in iterate_alignments(job, self.backend, first, checkpoint):
                    alignments.check_cancelled()
                    alignments.append(alignment)
                series, _ = (future.result() for future in futures)
            except RunCancelled:
                errors = (future.exception() for future in futures)
                raise next(error for error in errors if error and not isinstance(error, RunCancelled)) from None
            finally:
                alignments.cancel()
        with translate_os_errors(self.staging / TRANSFORMS, "written"):
            shutil.copyfile(alignments.path, self.staging / TRANSFORMS)
        write_manifest(series, alignments.spans, self.staging / MANIFEST)
        return series

    def _run_task(self, task: Callable[[Series], Series], series: Series) -> Series:
        try:
            return task(series)
        except BaseException:
            self.alignments.cancel()
            raise

    def _write_images(self, series: Series) -> Series:
        """Return `series` with the canvas that was written."""
        if self.crop or self.outputs.widen:
            series = crop_series(series) if self.crop else widen_series(series)
        if self.layout is None:
            return series

        def report_progress(index: int) -> None:
            self.alignments.check_cancelled()
            if len(self.alignments.spans) == len(series):
                self.job.progress(index, len(series), "images written")

        self.alignments[0]  # Decoding the inputs earlier would compete with the engine for memory.
        job, options = self.job, self.outputs
        layout = self.layout
        if series.grid.dimension == 3:  # The canvas may have another depth than the inputs.
            layout = plan_layout([_set_depth(image, series.grid.size[2]) for image in job.images], job.kind)
        aligned = AlignedSeries(
            series, job.images, {"interpolation": options.interpolation}, self.backend, report_progress
        )
        image, path, threads = aligned.create_image(layout), self.staging / ALIGNED, self.backend.threads
        is_pyramid = job.kind == "rounds" or is_large(image.size, image.pixel_bytes)
        labels = (is_pyramid or options.jpeg) and aligned.has_labels()
        check_image_output(image, path, jpeg=options.jpeg, labels=labels)
        write_image(image, path, jpeg=options.jpeg, labels=labels, threads=threads, pyramid=is_pyramid)
        if ALIGNED_NIFTI in list_output_names(options, series.grid):
            copy = replace(open_image(path), volume_grid=series.grid)
            check_image_output(copy, self.staging / ALIGNED_NIFTI)
            write_image(copy, self.staging / ALIGNED_NIFTI)
        if options.valid_mask:
            mask = aligned.create_valid_mask("C" if job.kind == "rounds" else SERIES_AXES[job.kind])
            write_image(mask, self.staging / VALID, labels=True, threads=threads)
        return series

    def _write_summaries(self, series: Series) -> Series:
        previews = PreviewCollector(series) if self.outputs.includes_report else None
        summaries = []
        for index, alignment in enumerate(series.alignments):
            summaries.append(summarize_image(series, index, alignment))
            if previews:
                image = self.job.images[index]
                previews.add_image(index, image.open_volume() if image.is_volume else image, alignment)
        write_bytes(self.staging / RESULTS, encode_csv(tabulate_summaries(series, summaries)))
        if previews:
            write_series_report(series, summaries, previews, self.staging / REPORT)
        return series
