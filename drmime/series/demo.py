"""Sections, rounds and a movie whose true maps are known, as files."""

from functools import partial
from pathlib import Path
from uuid import UUID

import numpy as np
import tifffile
from skimage import color, data, util

from drmime.io.ome import pack_colour
from drmime.outputs.demo import write_demo_inputs
from drmime.samples import Sample, TrueMap, make_sample
from drmime.series.directory import OUTPUT_NAMES
from drmime.transforms.series import Series, SeriesKind

_SECTION_COUNT, _FRAME_COUNT = 5, 40
_MARKER_COLOURS = {"CD3": (255, 0, 0), "CD8": (0, 255, 0), "Ki67": (255, 255, 0)}
_PHOTONS_AT_WHITE = 40


def write_demo_series(kind: SeriesKind, directory: Path, overwrite: bool) -> tuple[list[Path], list[TrueMap]]:
    """Write the input files. Returns their paths, and the map from the scene to each image."""
    writers = {"sections": _write_sections, "rounds": _write_rounds, "movie": _write_movie}
    write_files = partial(writers[kind], rng=np.random.default_rng(0))
    paths, samples = write_demo_inputs(directory, "series", OUTPUT_NAMES, write_files, overwrite)
    return paths, [sample.truth for sample in samples]


def measure_error(series: Series, true_maps: list[TrueMap]) -> float:
    """The mean distance of scene points, mapped from each image into the common frame, from their mean position."""
    fractions = np.linspace(0.25, 0.75, 6)
    scene_xy = np.stack(np.meshgrid(fractions, fractions), axis=-1).reshape(-1, 2) * series.images[0].grid.size
    mapped = np.array(
        [
            series.get_transform(moving=index).to_fixed(truth.to_moving(scene_xy))
            for index, truth in enumerate(true_maps)
        ]
    )
    return float(np.linalg.norm(mapped - mapped.mean(axis=0), axis=2).mean())


def _move_scene(scene: np.ndarray, rng: np.random.Generator, degrees: float, shift: float, wave: float) -> Sample:
    x, y = rng.uniform(-shift, shift, 2)
    seed, rotation = int(rng.integers(2**31)), rng.uniform(-degrees, degrees)
    return make_sample(scene, seed=seed, rotation=rotation, scale=1, shift=(x, y), wave=wave, remap=False)


def _separate_stains() -> tuple[np.ndarray, np.ndarray]:
    """The densities of the nuclear stain and of the antibody's, from 0 to 1."""
    nuclei, _, antibody = np.moveaxis(color.rgb2hed(data.immunohistochemistry()), 2, 0)
    return (nuclei / np.percentile(nuclei, 99.9)).clip(0, 1), (antibody / np.percentile(antibody, 99.9)).clip(0, 1)


def _write_sections(directory: Path, rng: np.random.Generator) -> list[Sample]:
    samples = [_move_scene(data.immunohistochemistry(), rng, 25, 0.04, 3) for _ in range(_SECTION_COUNT)]
    for index, sample in enumerate(samples):
        tifffile.imwrite(directory / f"section{index}.tif", sample.moving, photometric="rgb")
    return samples


def _write_rounds(directory: Path, rng: np.random.Generator) -> list[Sample]:
    (nuclei, antibody), samples = _separate_stains(), []
    for index, (marker, rgb) in enumerate(_MARKER_COLOURS.items()):
        signal = (1 - 4 * np.abs(antibody - 0.3 * (index + 1))).clip(0)
        samples.append(_move_scene(np.dstack([nuclei, signal]), rng, 3, 0.03, 2))
        channels = {"Name": ["DAPI", marker], "Color": [pack_colour(0, 0, 255), pack_colour(*rgb)]}
        # By default the UUID is random, and a second run would not write the same bytes.
        metadata = {"axes": "CYX", "Channel": channels, "UUID": str(UUID(bytes=rng.bytes(16), version=4))}
        tifffile.imwrite(directory / f"round{index}.ome.tif", np.moveaxis(samples[-1].moving, 2, 0), metadata=metadata)
    return samples


def _write_movie(directory: Path, rng: np.random.Generator) -> list[Sample]:
    scene = util.img_as_ubyte(_separate_stains()[1][:256, :256])
    samples = [_move_scene(scene, rng, 0.5, 0.02, 1) for _ in range(_FRAME_COUNT)]
    frames = rng.poisson([sample.moving * (_PHOTONS_AT_WHITE / 255) for sample in samples]).astype(np.uint16)
    tifffile.imwrite(directory / "movie.tif", frames, imagej=True, metadata={"axes": "TYX"})
    return samples
