"""The CPAB spatial transformer as a PyTorch layer. It needs the extra `torch`."""

import torch
from torch import Tensor

from drmime.cpab import operators
from drmime.cpab.space import MAX_STEPS, Boundary, Padding, check_cells, check_choice, check_count, check_size
from drmime.cpab.tensors import select_precision


class CPABTransformer(torch.nn.Module):
    """Warp images by CPAB transformations, as `CPAB.warp` does, with gradients for images and parameters.

    The layer maps (B, channels, [slices,] rows, columns) `images` and (B, dim) `theta` to (B, channels, *size) images.
    It has no weights, and runs on the device of its inputs. It works under `torch.compile`, `torch.export`, `vmap` and
    `torch.func.grad`, and has no second derivatives.

    Parameters
    ----------
    columns, rows : int
        Number of cells along x and y.
    size : tuple of int, optional
        The output's ([slices,] rows, columns) in pixels. The default is the input's.
    slices : int, optional
        Number of cells along z, which makes the layer 3-D.
    boundary : {"free", "zero", "extended"}
        The velocity at and beyond the edge of the unit square or cube; see `CPAB`.
    volume_preserving : bool
        Whether the fields have zero divergence.
    steps : int
        Number of integration steps. The error falls with its square.
    padding : {"zeros", "border"}
        Whether samples outside an image are zero or repeat its edge pixels.

    Examples
    --------
    >>> layer = CPABTransformer(4, 4, size=(24, 24))
    >>> layer(torch.rand(8, 3, 32, 32), torch.zeros(8, layer.dim)).shape
    torch.Size([8, 3, 24, 24])
    """

    def __init__(
        self,
        columns: int,
        rows: int,
        size: tuple[int, ...] | None = None,
        *,
        slices: int | None = None,
        boundary: Boundary = "free",
        volume_preserving: bool = False,
        steps: int = 50,
        padding: Padding = "zeros",
    ) -> None:
        super().__init__()
        cells = check_cells(columns, rows, slices)
        self.space = operators.get_space(cells, check_choice("boundary", boundary, Boundary), bool(volume_preserving))
        self.size = None if size is None else check_size(size, len(cells))
        self.steps = check_count("`steps`", steps, MAX_STEPS)
        self.padding = check_choice("padding", padding, Padding)

    @property
    def dim(self) -> int:
        return self.space.dim

    def extra_repr(self) -> str:
        return f"{self.space}, size={self.size}, steps={self.steps}, padding={self.padding!r}"

    def forward(self, images: Tensor, theta: Tensor) -> Tensor:
        self.space.check_warp_shapes(images.shape, theta.shape)
        size = list(images.shape[2:] if self.size is None else self.size)
        return operators.warp_images(images, theta, size, *self._get_flow_options(), self.padding)[0]

    def transform(self, points: Tensor, theta: Tensor) -> Tensor:
        """Transform (N, D) points of the unit square or cube as `CPAB.transform` does, with gradients for both."""
        shape = self.space.get_transformed_shape(points.shape, theta.shape)
        theta = torch.atleast_2d(theta)
        # Converted before the broadcast, so that the batch's gradients are summed in full precision.
        points = points.to(select_precision(points, theta)).expand(theta.shape[0], -1, -1)
        return operators.transform_points(points, theta, *self._get_flow_options()).reshape(shape)

    def _get_flow_options(self) -> tuple[list[int], str, bool, int]:
        return list(self.space.cells), self.space.boundary, self.space.volume_preserving, self.steps
