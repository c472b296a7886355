"""Every setting, with its type, range, default and meaning."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

Model = Literal[
    "translation",
    "rigid",
    "similarity",
    "affine",
    "homography",
    "translation+cpab",
    "rigid+cpab",
    "similarity+cpab",
    "affine+cpab",
    "homography+cpab",
    "cpab",
    "auto",
]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class PyramidSettings(Section, frozen=True):
    size: Annotated[int, Meta(ge=32, le=8192, description="Longer side of the finest whole level, in pixels")] = 720
    levels: Annotated[int, Meta(ge=1, le=8, description="Maximum number of levels, each half the size of the last")] = 6
    features: Annotated[
        Literal["structure", "tone", "both"],
        Meta(description="What is compared: local contrast and edge orientation, intensities and colour, or both"),
    ] = "structure"
    mask: Annotated[bool, Meta(description="Leave out padding and the surround of a round field of view")] = True
    rim: Annotated[
        float,
        Meta(ge=0, le=0.25, description="Further fraction of the longer side to mask inside a round field of view"),
    ] = 0.0
    finer: Annotated[bool, Meta(description="Continue on finer levels while they are informative")] = True


class SearchSettings(Section, frozen=True):
    enabled: Annotated[bool, Meta(description="Search for a start; if false, start from the identity")] = True
    rotation: Annotated[float, Meta(ge=0, le=180, description="Largest rotation to try, in degrees either way")] = 180.0
    mirror: Annotated[bool, Meta(description="Also try the moving image mirrored")] = True
    scale: Annotated[float, Meta(ge=1, le=8, description="Largest change of scale to try, either way")] = 5.0
    candidates: Annotated[int, Meta(ge=6, le=64, description="Starts that are trained briefly and compared")] = 8


class TrainingSettings(Section, frozen=True):
    iterations: Annotated[int, Meta(ge=20, le=20_000, description="Steps for critic and transform together")] = 240
    samples: Annotated[
        int, Meta(ge=512, le=65_536, multiple_of=64, description="Fresh samples a step, over all levels")
    ] = 1536
    sampling: Annotated[Literal["edges", "uniform"], Meta(description="Where samples are drawn")] = "edges"
    width: Annotated[int, Meta(ge=8, le=256, multiple_of=4, description="Units in each of the critic's layers")] = 16
    weighting: Annotated[
        Literal["sliding", "equal", "in_turn"],
        Meta(description="All levels at once with weight sliding from coarse to fine, or equal; or one at a time"),
    ] = "sliding"
    rate: Annotated[float, Meta(gt=0, le=0.02, description="First learning rate of the linear part")] = 0.002
    slowing: Annotated[float, Meta(ge=1, le=10_000, description="Factor by which that rate falls in the end")] = 100.0
    finest_correction: Annotated[bool, Meta(description="Give the finest level extra linear coefficients")] = False


class DeformationSettings(Section, frozen=True):
    cells: Annotated[int, Meta(ge=3, le=255, description="Cells along each side of the CPAB grid")] = 31
    stiffness: Annotated[float, Meta(ge=0, le=1e6, description="Weight of the smoothness prior")] = 1.0


class Settings(Section, frozen=True):
    model: Annotated[
        Model, Meta(description="The family of maps; the result never leaves it. Under auto the evidence selects it")
    ] = "auto"
    pyramid: PyramidSettings = field(default_factory=PyramidSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    deformation: DeformationSettings = field(default_factory=DeformationSettings)
