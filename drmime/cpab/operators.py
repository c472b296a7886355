"""The PyTorch operators `drmime::transform_points` and `drmime::warp_images`, and their gradients.

An operator takes its space as plain values, so an exported graph holds no constants and needs only this module. Every
tensor argument and result has the batch as its first axis, so one `vmap` rule serves all operators.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from drmime.cpab import integration
from drmime.cpab.space import CPAB, MAX_STEPS, Boundary, Padding, check_count, check_shape
from drmime.cpab.tensors import get_launcher, select_precision
from drmime.errors import ArgumentError
from drmime.kernels.lanes import pad_count

# The first call allocates cached constants, which must not come from the memory pool of a compiled CUDA graph.
_define_operator = partial(torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


@lru_cache(32)
def get_space(cells: tuple[int, ...], boundary: str, volume_preserving: bool) -> CPAB:
    """The space with `cells` along x, y[, z]."""
    if len(cells) not in (2, 3):
        raise ArgumentError(f"`cells` must have 2 or 3 elements, not {len(cells)}")
    slices = cells[2] if len(cells) == 3 else None
    return CPAB(cells[0], cells[1], cast(Boundary, boundary), volume_preserving, slices=slices)


class _TensorSpace:
    """A space's constants on one device and in one precision, and its flow on tensors."""

    def __init__(self, space: CPAB, device: torch.device, dtype: torch.dtype) -> None:
        self.space, self.dtype, self.launcher = space, dtype, get_launcher(device)
        self.cells = torch.tensor(space.cells, dtype=dtype, device=device)[:, None]
        self.coupled_fields = torch.tensor(space.basis.coupled_fields, dtype=dtype, device=device)
        self.free_indices = torch.tensor(space.basis.free_indices, device=device)
        self.coupled_indices = torch.tensor(space.basis.coupled_indices, device=device)

    def flatten(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).contiguous().view(-1)

    def pad_rows(self, rows: Tensor) -> Tensor:
        """A flat copy whose last axis is zero-padded to a multiple of the vector length."""
        return self.flatten(torch.nn.functional.pad(rows, (0, pad_count(rows.shape[-1]) - rows.shape[-1])))

    def pack_points(self, points: Tensor) -> Tensor:
        """(B, N, D) points of the unit square or cube as rows in cells. A broadcast batch gives a single set."""
        return self.pad_rows((points if points.stride(0) else points[:1]).mT * self.cells)

    def integrate(self, rows: Tensor, theta: Tensor, steps: int, shares_points: bool) -> Tensor:
        flow = self.space.grid, self._compute_fields(theta), rows, check_count("`steps`", steps, MAX_STEPS)
        return integration.launch_flow(self.launcher, *flow, shares_points=shares_points)

    def backpropagate(self, rows: Tensor, theta: Tensor, steps: int, gradient: Tensor) -> Tensor:
        """Return the gradient at `theta`, and replace `gradient` by that at the starting points."""
        flow = self.space.grid, self._compute_fields(theta), rows, check_count("`steps`", steps, MAX_STEPS)
        sums, copies = integration.backpropagate_flow(self.launcher, *flow, gradient)
        fields_gradient = sums.view(copies, len(theta), self.space.basis.size).sum(0)
        theta_gradient = fields_gradient.index_select(1, self.free_indices) * self.space.basis.unit
        if not len(self.coupled_fields):
            return theta_gradient
        coupled = _multiply_matrices(fields_gradient.index_select(1, self.coupled_indices), self.coupled_fields.T)
        return torch.cat([theta_gradient, coupled], 1)

    def _compute_fields(self, theta: Tensor) -> Tensor:
        theta, free_count = theta.to(self.dtype), len(self.free_indices)
        fields = theta.new_zeros(len(theta), self.space.basis.size)
        fields.index_copy_(1, self.free_indices, theta[:, :free_count] * self.space.basis.unit)
        if len(self.coupled_fields):
            fields.index_copy_(1, self.coupled_indices, _multiply_matrices(theta[:, free_count:], self.coupled_fields))
        return fields.view(-1)


_get_cached_tensor_space = lru_cache(32)(_TensorSpace)


def _get_tensor_space(cells: Sequence[int], boundary: str, volume_preserving: bool, *tensors: Tensor) -> _TensorSpace:
    space = get_space(tuple(cells), boundary, volume_preserving)
    return _get_cached_tensor_space(space, tensors[0].device, select_precision(*tensors))


@lru_cache(32)
def _get_pixel_centres(flow: _TensorSpace, size: tuple[int, ...]) -> Tensor:
    return flow.pad_rows(flow.cells.new_tensor(flow.space.make_pixel_centres(*size).T))


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def _unpad_rows(flat: Tensor, shape: Sequence[int]) -> Tensor:
    return flat.view(*shape[:-1], pad_count(shape[-1]))[..., : shape[-1]]


def _check_point_shapes(space: CPAB, points: Tensor, theta: Tensor) -> None:
    check_shape("points", points.shape, ("B", "N", len(space.cells)))
    check_shape("theta", theta.shape, (len(points), space.dim))


def _get_moved_shape(batch: int, size: Sequence[int]) -> tuple[int, int, int]:
    return batch, len(size), pad_count(math.prod(size))


@_define_operator("drmime::transform_points")
def _transform_points(
    points: Tensor, theta: Tensor, cells: Sequence[int], boundary: str, volume_preserving: bool, steps: int
) -> Tensor:
    """(B, N, D) `points` after unit time in the fields of (B, dim) `theta`."""
    flow = _get_tensor_space(cells, boundary, volume_preserving, points, theta)
    _check_point_shapes(flow.space, points, theta)
    moved = flow.integrate(flow.pack_points(points), theta, steps, shares_points=not points.stride(0))
    result = moved.new_empty(points.shape)
    torch.div(_unpad_rows(moved, points.mT.shape), flow.cells, out=result.mT)
    return result


@_transform_points.register_fake
def _allocate_points(points: Tensor, theta: Tensor, *_: Any) -> Tensor:
    return points.new_empty(points.shape, dtype=select_precision(points, theta))


@_define_operator("drmime::transform_points_backward")
def _backpropagate_points(
    gradient: Tensor,
    points: Tensor,
    theta: Tensor,
    cells: Sequence[int],
    boundary: str,
    volume_preserving: bool,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """The gradients at `points` and `theta`."""
    flow = _get_tensor_space(cells, boundary, volume_preserving, gradient, points, theta)
    _check_point_shapes(flow.space, points, theta)
    check_shape("gradient", gradient.shape, points.shape)
    rows_gradient = flow.pad_rows(gradient.mT / flow.cells)
    theta_gradient = flow.backpropagate(flow.pack_points(points), theta, steps, rows_gradient)
    points_gradient = rows_gradient.new_empty(points.shape)
    torch.mul(_unpad_rows(rows_gradient, points.mT.shape), flow.cells, out=points_gradient.mT)
    return points_gradient, theta_gradient


@_backpropagate_points.register_fake
def _allocate_point_gradients(gradient: Tensor, points: Tensor, theta: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = select_precision(gradient, points, theta)
    return points.new_empty(points.shape, dtype=dtype), theta.new_empty(theta.shape, dtype=dtype)


@_define_operator("drmime::warp_images")
def _warp_images(
    images: Tensor,
    theta: Tensor,
    size: Sequence[int],
    cells: Sequence[int],
    boundary: str,
    volume_preserving: bool,
    steps: int,
    padding: str,
) -> tuple[Tensor, Tensor]:
    """The warped images, and the moved pixel centres, which the gradient needs."""
    flow = _get_tensor_space(cells, boundary, volume_preserving, images, theta)
    layout, shape = flow.space.get_warp_layout(images.shape, theta.shape, size, cast(Padding, padding))
    moved = flow.integrate(_get_pixel_centres(flow, shape[2:]), theta, steps, shares_points=True)
    values = integration.sample_images(flow.launcher, layout, flow.flatten(images), moved)
    warped = _unpad_rows(values, (*shape[:2], math.prod(size))).contiguous().view(shape)
    return warped, moved.view(_get_moved_shape(len(images), size))


@_warp_images.register_fake
def _allocate_images(images: Tensor, theta: Tensor, size: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    warped = images.new_empty((*images.shape[:2], *size), dtype=select_precision(images, theta))
    return warped, warped.new_empty(_get_moved_shape(images.shape[0], size))


@_define_operator("drmime::warp_images_backward")
def _backpropagate_images(
    gradient: Tensor,
    images: Tensor,
    theta: Tensor,
    moved: Tensor,
    needs_image_gradient: bool,
    cells: Sequence[int],
    boundary: str,
    volume_preserving: bool,
    steps: int,
    padding: str,
) -> tuple[Tensor, Tensor]:
    """The gradients at `images` and `theta`. The first has the shape (B, 0) unless `needs_image_gradient`."""
    flow = _get_tensor_space(cells, boundary, volume_preserving, gradient, images, theta, moved)
    layout, shape = flow.space.get_warp_layout(images.shape, theta.shape, gradient.shape[2:], cast(Padding, padding))
    check_shape("gradient", gradient.shape, shape)
    check_shape("moved", moved.shape, _get_moved_shape(len(images), shape[2:]))
    arrays = flow.flatten(images), flow.flatten(moved), flow.pad_rows(gradient.flatten(2))
    images_gradient, moved_gradient = integration.backpropagate_sampling(
        flow.launcher, layout, *arrays, needs_image_gradient
    )
    theta_gradient = flow.backpropagate(_get_pixel_centres(flow, shape[2:]), theta, steps, moved_gradient)
    return images_gradient.view(images.shape if needs_image_gradient else (len(images), 0)), theta_gradient


@_backpropagate_images.register_fake
def _allocate_image_gradients(
    gradient: Tensor, images: Tensor, theta: Tensor, moved: Tensor, needs_image_gradient: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    dtype = select_precision(gradient, images, theta, moved)
    images_shape = images.shape if needs_image_gradient else (images.shape[0], 0)
    return images.new_empty(images_shape, dtype=dtype), theta.new_empty(theta.shape, dtype=dtype)


def _fold_mapped_axis(function: Callable[..., Any], info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    """The `vmap` rule: merge the mapped axis into the batch axis, and call `function` once."""
    folded = list(arguments)
    for index, (argument, axis) in enumerate(zip(arguments, in_dims, strict=False)):
        if isinstance(argument, Tensor):
            mapped = argument.expand(info.batch_size, *argument.shape) if axis is None else argument.movedim(axis, 0)
            folded[index], batch_shape = mapped.flatten(0, 1), mapped.shape[:2]
    results = function(*folded)
    if isinstance(results, Tensor):
        return results.unflatten(0, batch_shape), 0
    return tuple(result.unflatten(0, batch_shape) for result in results), (0,) * len(results)


def _register_transforms(operator: Any, setup_context: Callable[..., None], backward: Callable[..., Any]) -> Any:
    """Register the autograd and `vmap` rules of `operator`, and return a function that calls it.

    `torch.func.grad` rejects an operator's own autograd rule, so the function applies the same rules through an
    `autograd.Function`. Compiled and exported graphs contain only the operator.
    """
    operator.register_autograd(backward, setup_context=setup_context)
    operator.register_vmap(partial(_fold_mapped_axis, operator))
    methods = {
        "forward": lambda *arguments: operator(*arguments),
        "setup_context": setup_context,
        "backward": backward,
        "vmap": lambda *arguments: _fold_mapped_axis(apply_function, *arguments),
    }
    function: Any = type(
        "CPAB", (torch.autograd.Function,), {name: staticmethod(method) for name, method in methods.items()}
    )

    @torch.compiler.allow_in_graph
    def apply_function(*arguments: Any) -> Any:
        return function.apply(*arguments)

    return apply_function


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    """The gradient operators have no derivative."""


def _reject_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("the CPAB layer has no second derivatives")


def _save_points(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _differentiate_points(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_apply_points_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options)


def _save_images(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[3:]


def _differentiate_images(ctx: Any, gradient: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    images_gradient = theta_gradient = None
    if gradient is not None:
        arguments = gradient, *ctx.saved_tensors, ctx.needs_input_grad[0], *ctx.options
        images_gradient, theta_gradient = _apply_images_backward(*arguments)
    return images_gradient if ctx.needs_input_grad[0] else None, theta_gradient, None, *[None] * len(ctx.options)


_apply_points_backward = _register_transforms(_backpropagate_points, _save_nothing, _reject_second_derivative)
_apply_images_backward = _register_transforms(_backpropagate_images, _save_nothing, _reject_second_derivative)
transform_points = _register_transforms(_transform_points, _save_points, _differentiate_points)
warp_images = _register_transforms(_warp_images, _save_images, _differentiate_images)
