"""Give each frame that could not be located a motion from the nearest frames that could."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from drmime.transforms.quality import QualityMap


class FrameResult[Motion](NamedTuple):
    motion: Motion | None
    """None if the frame could not be located."""
    reason: str
    """A lower-case clause, or empty if the frame is ok."""
    confidence: float
    quality: QualityMap | None = None

    def format_reason(self, bridging_clause: str) -> str:
        """One short sentence, since it is saved with every frame."""
        clause = self.reason or "it matches the template"
        return clause[0].upper() + clause[1:] + ("." if self.motion else f"; {bridging_clause}.")


def bridge_frames[Motion](
    results: Iterable[tuple[int, FrameResult[Motion]]],
    locate_frame: Callable[[int], FrameResult[Motion]],
    combine_motions: Callable[[list[Motion], list[float]], Motion],
    identity: Motion,
) -> Iterator[tuple[Motion, FrameResult[Motion]]]:
    """Yield each of the consecutive (index, result) `results` with its own motion, or else with a combined one.

    `combine_motions` takes the nearest located frames' motions and their inverse distances. `locate_frame` is called
    only for frames before the first of `results`.
    """
    previous: tuple[int, Motion] | None = None
    pending: list[tuple[int, FrameResult[Motion]]] = []

    def interpolate_pending(following: tuple[int, Motion] | None) -> Iterator[tuple[Motion, FrameResult[Motion]]]:
        earlier = ((index, locate_frame(index).motion) for index in range(pending[0][0] - 1, -1, -1))
        preceding = previous or next(((index, motion) for index, motion in earlier if motion), None)
        anchors = [anchor for anchor in (preceding, following) if anchor] or [(-1, identity)]
        for index, result in pending:
            weights = [1 / abs(index - anchor_index) for anchor_index, _ in anchors]
            yield combine_motions([motion for _, motion in anchors], weights), result
        pending.clear()

    for index, result in results:
        if result.motion is None:
            pending.append((index, result))
            continue
        if pending:
            yield from interpolate_pending((index, result.motion))
        previous = index, result.motion
        yield result.motion, result
    if pending:
        yield from interpolate_pending(None)
