"""CPAB in plain PyTorch, as the paper gives it: one matrix exponential a triangle, then a look-up at every step.

It shares only the basis with drmime, and leaves gradients to autograd.
"""

import numpy as np
import torch
from torch.nn import functional

from drmime.cpab.integration import unpack_velocities

# The corners of a cell's top, right, bottom and left triangle, as x and y; the third is the cell's centre.
EDGES = [((0, 0), (1, 0)), ((1, 0), (1, 1)), ((0, 1), (1, 1)), ((0, 0), (0, 1))]


class PlainCPAB:
    def __init__(self, space, steps=50, dtype=torch.float32, device="cpu"):
        packed = space.basis.fields(np.eye(space.dim)).reshape(space.dim, 2, 2, space.rows + 1, space.columns + 1)
        corners, centres = unpack_velocities(packed)
        # Where the field is constant outwards, a ring of further cells says so.
        self.ring = 0 if space.boundary == "extended" else 1
        if self.ring:
            corners = np.pad(corners, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
            inner = centres
            centres = (corners[:, :-1, :-1] + corners[:, :-1, 1:] + corners[:, 1:, :-1] + corners[:, 1:, 1:]) / 4
            centres[:, 1:-1, 1:-1] = inner
        self.rows, self.columns = centres.shape[1:3]
        matrices = np.zeros((space.dim, self.rows, self.columns, 4, 3, 3))
        for row, column, side in np.ndindex(self.rows, self.columns, 4):
            vertices = [(column + x, row + y, 1) for x, y in (*EDGES[side], (0.5, 0.5))]
            velocities = [corners[:, row + y, column + x] for x, y in EDGES[side]] + [centres[:, row, column]]
            matrices[:, row, column, side, :2] = np.stack(velocities, axis=-1) @ np.linalg.inv(np.transpose(vertices))
        self.basis = torch.tensor(matrices.reshape(space.dim, -1), dtype=dtype, device=device)
        self.cells = torch.tensor([space.columns, space.rows], dtype=dtype, device=device)
        self.steps = steps

    def transform(self, points, theta):
        """(N, 2) points and (B, dim) parameters to (B, N, 2) points."""
        matrices = torch.linalg.matrix_exp((theta @ self.basis).view(len(theta), -1, 3, 3) / self.steps)
        start = (points * self.cells + self.ring).expand(len(theta), -1, -1)
        return (self.integrate(matrices[:, :, :2], start) - self.ring) / self.cells

    def integrate(self, matrices, points):
        fields = torch.arange(len(points), device=points.device)[:, None]
        for _ in range(self.steps):
            current = matrices[fields, self.locate_triangles(*points.detach().unbind(-1))]
            points = (current[..., :2] @ points[..., None])[..., 0] + current[..., 2]
        return points

    def locate_triangles(self, x, y):
        column, row = x.floor().clamp(0, self.columns - 1), y.floor().clamp(0, self.rows - 1)
        x, y = x - column - 0.5, y - row - 0.5
        side = torch.where(x.abs() > y.abs(), 2 - x.sign(), 2.0 * (y > 0))
        return (4 * (row * self.columns + column) + side).long()

    def warp(self, images, theta, size, padding="zeros"):
        y, x = ((torch.arange(side, dtype=theta.dtype, device=theta.device) + 0.5) / side for side in size)
        centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1).view(-1, 2)
        grid = 2 * self.transform(centres, theta).view(len(theta), *size, 2) - 1
        return functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)


class TunedCPAB(PlainCPAB):
    """The same with each coordinate and matrix entry in a plane of its own, which suits PyTorch far better."""

    def integrate(self, matrices, points):
        table, (x, y) = matrices.flatten(2).transpose(1, 2).contiguous(), points.unbind(-1)
        for _ in range(self.steps):
            triangles = self.locate_triangles(x.detach(), y.detach())
            a, b, c, d, e, f = table.gather(2, triangles[:, None].expand(-1, 6, -1)).unbind(1)
            x, y = a * x + b * y + c, d * x + e * y + f
        return torch.stack([x, y], dim=-1)
