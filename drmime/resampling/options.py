"""The keyword arguments of a warp."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from drmime.backends import Backend

Side = Literal["fixed", "moving"]
OTHER_SIDE: dict[Side, Side] = {"fixed": "moving", "moving": "fixed"}


class WarpOptions(TypedDict, total=False):
    source: Side
    """The image whose grid the input shares. Default: moving."""
    target: Side | None
    """The image whose grid the output takes. Default: the other one."""
    interpolation: Literal["nearest", "linear", "cubic"] | None
    """Default: linear for channels classified as intensities, otherwise nearest."""
    fill: float | Sequence[float] | None
    """The value outside the input, for all channels or for each. Default: nodata, background, air or 0."""
    axes: str | None
    """The dimensions of an array, such as "CYX", "YXC" or "ZYX". Default: inferred from the registered size."""
    plane: str | None
    """Which scene of a file that has several to warp, such as "I=1". Default: the largest."""
    level: int
    """Which level of the input file's pyramid to warp. Default: 0, the full size."""
    scale: float | None
    """States that the input is the registered image resized by this factor, and not a crop."""
    widen: bool
    """Widen the canvas to hold both images."""
    device: str | Backend
    """As for `register`. Default: auto."""
