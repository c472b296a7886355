"""Small pairs with known maps, and the measures that tests of matching share."""

import numpy as np
from scipy import ndimage

import drmime
from drmime.samples import make_sample


def texture(shape, seed=0):
    """Noise with detail at every scale, from 0 to 1."""
    random = np.random.default_rng(seed)
    layers = (ndimage.gaussian_filter(random.normal(size=shape), sigma) for sigma in (1.2, 3, 8))
    return np.clip(0.5 + 0.09 * sum(layer / layer.std() for layer in layers), 0, 1)


def moved(image, **motion):
    """A pair that differs by a linear map alone, unless `motion` says otherwise."""
    return make_sample(image, **{"wave": 0, "remap": False} | motion)


def grid(shape, margin=0.1):
    """(N, 2) points over an image of `shape`."""
    shares = np.linspace(margin, 1 - margin, 10)
    return np.stack(np.meshgrid(shares * (shape[1] - 1), shares * (shape[0] - 1)), axis=-1).reshape(-1, 2)


def distance(points, others):
    return np.linalg.norm(points - others, axis=1).mean()


def error(sample, fixed=None, moving=None, **options):
    """The error of a registration, which must be `ok`, of the sample's images or of altered ones."""
    fixed, moving = sample.fixed if fixed is None else fixed, sample.moving if moving is None else moving
    result = drmime.register(fixed, moving, **options)
    assert result.verdict == "ok", result.reason
    return sample.error(result.transform.to_fixed)
