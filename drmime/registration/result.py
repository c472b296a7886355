"""The data of a registered pair, from which its report is made."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from drmime.errors import DrmimeError
from drmime.io.image import Image
from drmime.io.snapshot import InputSnapshot
from drmime.preprocessing.inputs import AnyPair, open_pair
from drmime.registration.alignment import Alignment
from drmime.registration.start import Start
from drmime.transforms.transform import Transform
from drmime.transforms.verdict import Verdict

_IMAGE_PARAMETERS = ("fixed", "moving", "fixed_mask", "moving_mask")


@dataclass(frozen=True)
class PairArguments:
    """The arguments of `open_pair` in a form that can be pickled, which an opened image cannot."""

    keywords: dict[str, Any]
    snapshot: InputSnapshot

    @classmethod
    def create(cls, keywords: Mapping[str, Any], pair: AnyPair) -> Self:
        """`pair` was opened with `keywords`. Files are recorded by absolute path, and arrays by reference."""
        sources = {name: keywords[name] for name in _IMAGE_PARAMETERS}
        sources = {name: each.path or each if isinstance(each, Image) else each for name, each in sources.items()}
        paths = {name: Path(each).absolute() for name, each in sources.items() if isinstance(each, str | os.PathLike)}
        snapshot = InputSnapshot.merge([pair.fixed.image.snapshot, pair.moving.image.snapshot])
        return cls({**keywords, **paths}, snapshot.copy_with_files(paths.values()))

    def open(self) -> AnyPair:
        """Open the pair again. Raises DrmimeError if one of its files has changed."""
        self.snapshot.verify()
        return open_pair(**self.keywords)


@dataclass(frozen=True)
class PairResult:
    """The fields of `drmime.Result`. After unpickling, `pair` is opened again on first access."""

    transform: Transform = field(repr=False)
    verdict: Verdict
    reason: str
    seconds: float
    alignment: Alignment = field(repr=False)
    pair: AnyPair = field(repr=False, compare=False)
    start: Start | None = field(default=None, repr=False)
    arguments: PairArguments | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "pair"}

    if not TYPE_CHECKING:  # A type checker would accept every attribute name.

        def __getattr__(self, name: str) -> AnyPair:
            if name != "pair":
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
            if self.arguments is None:
                raise DrmimeError("this copy of a result does not record its images")
            return vars(self).setdefault("pair", self.arguments.open())
