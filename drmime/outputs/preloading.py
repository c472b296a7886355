"""Overlaps the start-up of one registration with decoding, which releases the GIL."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

from drmime.backends.threads import count_available_threads
from drmime.preprocessing.inputs import AnyPair, InputPair


@contextmanager
def preload_pair(pair: AnyPair, overview_size: int, *, for_warp: bool, for_report: bool) -> Iterator[None]:
    """Decode the overviews while modules are imported, and the full-size pixels for the outputs during the body."""
    is_planar = isinstance(pair, InputPair)
    modules = ["drmime.api", *["drmime.io.tiff_writing"] * (for_warp and is_planar), *["drmime.report"] * for_report]
    spare_threads, sides = count_available_threads() - 1, (pair.fixed, pair.moving)
    decoders = ThreadPoolExecutor(min(max(spare_threads, 1), len(sides)))
    try:
        overviews = [decoders.submit(side.preload, overview_size) for side in sides]
        if is_planar and spare_threads:
            # One pixel makes a format without regions decode its page. The outputs' own reads raise any error again.
            for side in [pair.moving] * for_warp + [pair.fixed] * for_report:
                decoders.submit(side.image.read, (0, 0, 1, 1))
        for module in modules:
            import_module(module)
        if is_cancelled := overviews[1].cancel():
            pair.moving.preload(overview_size)
        for overview in overviews[: 1 if is_cancelled else 2]:
            overview.result()
        yield
    finally:
        decoders.shutdown(cancel_futures=True)
