"""Classify distorted digits with and without a spatial transformer, and draw the warps that each one learns.

Needs PyTorch, and scikit-learn for its copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import statistics
from functools import partial

import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from drmime.layer import CPABTransformer

SIDE = 24
BATCH = 64
TRAINING_DIGITS = 1300
"""Of 1797. The rest are only ever tested on."""
DISTORTIONS_PER_DIGIT = 12


def make_lattice(side):
    """Pixel centres as (side * side, 2) points from -1 to 1, as `grid_sample` takes them."""
    centres = (2 * torch.arange(side) + 1) / side - 1
    return torch.cartesian_prod(centres, centres).flip(1)


PIXELS = make_lattice(SIDE)


def sample_images(images, points):
    return functional.grid_sample(images, points.view(-1, SIDE, SIDE, 2), align_corners=False)


def distort_digits(images, labels):
    """Copies of each digit, rotated, scaled, translated, and deformed by smooth noise outside every model's family."""
    images, labels = images.repeat(DISTORTIONS_PER_DIGIT, 1, 1, 1), labels.repeat(DISTORTIONS_PER_DIGIT)
    count = len(images)
    similarities = torch.polar(1.2 + 0.5 * torch.rand(count, 1), 1.6 * (torch.rand(count, 1) - 0.5))
    points = torch.view_as_real(similarities * torch.view_as_complex(PIXELS)) + 0.6 * (torch.rand(count, 1, 2) - 0.5)
    displacements = functional.interpolate(0.15 * torch.randn(count, 2, 4, 4), SIDE, mode="bicubic")
    return sample_images(images, points + displacements.flatten(2).mT), labels


# A warp has `dim` parameters that start at zero, and maps the output's pixels to where they are read from.
class Affine:
    dim = 6

    def __call__(self, theta, points=PIXELS):
        return points + points @ theta[:, :4].view(-1, 2, 2) + theta[:, None, 4:]


class ThinPlateSpline:
    def __init__(self, side):
        knots = make_lattice(side)

        def compute_terms(points):
            squares = torch.cdist(points, knots).square()
            return torch.cat([torch.xlogy(squares, squares), functional.pad(points, (0, 1), value=1)], dim=1)

        system = torch.cat([compute_terms(knots), functional.pad(compute_terms(knots)[:, -3:].T, (0, 3))])
        self.dim, self.weights = 2 * len(knots), (compute_terms(PIXELS) @ system.inverse())[:, :-3]

    def __call__(self, theta):
        return PIXELS + self.weights @ theta.view(len(theta), -1, 2)


class Cpab:
    def __init__(self, cells):
        self.layer, self.cells = CPABTransformer(cells, cells, boundary="extended"), cells
        self.dim = self.layer.dim

    def __call__(self, theta):
        # Parameters count quarter cells. Scaled, they move points as far as the other warps' do.
        return 2 * self.layer.transform((PIXELS + 1) / 2, 2 * self.cells * theta) - 1


class AffineAndCpab:
    def __init__(self, cells):
        self.affine, self.cpab = Affine(), Cpab(cells)
        self.dim = self.affine.dim + self.cpab.dim

    def __call__(self, theta):
        return self.affine(theta[:, : self.affine.dim], self.cpab(theta[:, self.affine.dim :]))


WARPS = {
    "none": lambda: None,
    "affine": Affine,
    "thin-plate spline 4 x 4": partial(ThinPlateSpline, 4),
    **{f"CPAB {cells} x {cells}": partial(Cpab, cells) for cells in (1, 2, 4)},
    "affine + CPAB 2 x 2": partial(AffineAndCpab, 2),
}


def make_network(width, outputs):
    convolutions = nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*convolutions, nn.Linear(SIDE * SIDE, width), nn.ReLU(), nn.Linear(width, outputs))


class Classifier(nn.Module):
    """Without a warp the classifier is twice as wide, so that all models have about as many weights."""

    def __init__(self, warp):
        super().__init__()
        self.warp, self.classify = warp, make_network(32 if warp else 64, 10)
        if warp:
            self.locate = make_network(32, warp.dim)
            nn.init.zeros_(self.locate[-1].weight)
            nn.init.zeros_(self.locate[-1].bias)

    def predict_source_points(self, images):
        return self.warp(0.1 * self.locate(images)) if self.warp else PIXELS.expand(len(images), -1, -1)

    def forward(self, images):
        return self.classify(sample_images(images, self.predict_source_points(images)) if self.warp else images)


def train_model(model, images, labels, iterations):
    optimiser = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
    for batch in torch.randint(len(images), (iterations, BATCH)):
        optimiser.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()


@torch.no_grad()
def draw_warps(models, images, path, zoom=4, margin=140):
    """A row for each model: each digit under the grid that the model reads, then what its classifier sees."""
    tile = zoom * SIDE
    canvas = Image.new("RGB", (margin + 2 * len(images) * (tile + 2), len(models) * (tile + 2)), "white")
    for row, (name, model) in enumerate(models.items()):
        ImageDraw.Draw(canvas).text((4, row * (tile + 2) + tile // 2), name, "black")
        source_points = model.predict_source_points(images)
        for column, (*both, points) in enumerate(
            zip(images, sample_images(images, source_points), source_points, strict=True)
        ):
            panels = [
                Image.fromarray((255 * image[0]).byte().numpy()).resize((tile, tile)).convert("RGB") for image in both
            ]
            grid = (points.view(SIDE, SIDE, 2) + 1) * tile / 2
            for line in (*grid[1::3], *grid.transpose(0, 1)[1::3]):
                ImageDraw.Draw(panels[0]).line(line.flatten().tolist(), "orange")
            for index, picture in enumerate(panels, 2 * column):
                canvas.paste(picture, (margin + index * (tile + 2), row * (tile + 2)))
    canvas.save(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=1500)
    parser.add_argument("--picture", default="learned-warps.png")
    options = parser.parse_args(arguments)

    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    torch.manual_seed(0)
    training = distort_digits(images[:TRAINING_DIGITS], labels[:TRAINING_DIGITS])
    test_images, test_labels = distort_digits(images[TRAINING_DIGITS:], labels[TRAINING_DIGITS:])
    models = {}
    print("| Transformer | Parameters | Mean accuracy, % | Each seed |\n|---|---|---|---|")
    for name, make_warp in WARPS.items():
        warp, accuracies = make_warp(), []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            models[name] = model = Classifier(warp)
            train_model(model, *training, options.iterations)
            with torch.no_grad():
                accuracies.append(100 * (model(test_images).argmax(1) == test_labels).float().mean().item())
        per_seed = ", ".join(f"{accuracy:.1f}" for accuracy in accuracies)
        print(f"| {name} | {warp.dim if warp else 0} | {statistics.mean(accuracies):.1f} | {per_seed} |", flush=True)
    draw_warps(models, test_images[:5], options.picture)


if __name__ == "__main__":
    main()
