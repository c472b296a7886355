"""Estimates how many pairs fit in memory concurrently."""

import math
from contextlib import suppress
from pathlib import Path

import psutil

from drmime.io.image import Image
from drmime.preprocessing.inputs import AnyPair, VolumePair

_MATCHING_BYTES = 100 << 20
_REGION_BYTES = 256 << 20
"""The peak memory of reading and warping a TIFF by regions, for any image size."""
_MAX_REFINEMENT_PIXELS = 16_000_000
"""The maximum pixel count held for the finer levels, with `_FEATURE_BYTES` of features per pixel."""
_FEATURE_BYTES = 4
_VOLUME_MATCHING_BYTES = 384 << 20
_MAX_VOLUME_VOXELS = 12_000_000
_BYTES_PER_VOXEL = 60
"""For both volumes' overviews, pyramids and features, and for the deformation. Larger volumes are read reduced."""
_UNTILED_SUFFIXES = (".jpg", ".jpeg", ".png")
_USABLE_FRACTION = 0.8


def estimate_pair_bytes(pair: AnyPair) -> int:
    """Estimate an upper bound of a pair's peak memory from its headers."""
    if isinstance(pair, VolumePair):
        voxel_count = min(max(math.prod(pair.fixed.size), math.prod(pair.moving.size)), _MAX_VOLUME_VOXELS)
        decoding_bytes = sum(_estimate_decoding_bytes(side.image) for side in (pair.fixed, pair.moving))
        return _VOLUME_MATCHING_BYTES + decoding_bytes + voxel_count * _BYTES_PER_VOXEL
    return _MATCHING_BYTES + sum(
        _estimate_decoding_bytes(side.image) + _estimate_refinement_bytes(side.image, len(side.channels))
        for side in (pair.fixed, pair.moving)
    )


def _estimate_decoding_bytes(image: Image) -> int:
    # The factor 2 covers the reduced levels and the decoder's buffers.
    return 2 * image.nbytes if image.name.lower().endswith(_UNTILED_SUFFIXES) else min(2 * image.nbytes, _REGION_BYTES)


def _estimate_refinement_bytes(image: Image, channels: int) -> int:
    return min(math.prod(image.size), _MAX_REFINEMENT_PIXELS) * (channels * image.dtype.itemsize + _FEATURE_BYTES)


def compute_max_concurrent_pairs(required_bytes: int) -> int:
    """Return the number of pairs of `required_bytes` each that fit in memory, and at least 1."""
    return max(1, int(_USABLE_FRACTION * get_available_bytes() / required_bytes))


def get_available_bytes(root: Path = Path("/")) -> int:
    """Free memory, or less where a container or a job scheduler limits this process."""
    resident_bytes = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - resident_bytes for limit in _read_cgroup_limits(root))])


def _read_cgroup_limits(root: Path) -> list[int]:
    """Read the limits of the process's control group and its ancestors, for cgroups v1 and v2."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):  # No such controller, or "max".
                    limits.append(int((root / "sys/fs/cgroup" / controllers / directory / name).read_text()))
    return limits
