"""The Adam optimizer, for gradient ascent."""

import numpy as np

from drmime.kernels.lanes import F, Value, device_function, sqrt

_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.98


def correct_bias(rates: np.ndarray) -> np.ndarray:
    """Multiply the learning rate of each iteration by Adam's bias correction."""
    steps = np.arange(1, len(rates) + 1)
    return rates * np.sqrt(1 - _SQUARE_DECAY**steps) / (1 - _MEAN_DECAY**steps)


@device_function
def apply_adam_step(
    value: Value, mean: Value, square: Value, gradient: Value, rate: Value, precision: Value
) -> tuple[Value, Value, Value]:
    """The next value and moments, under a Gaussian prior about zero. The prior is applied implicitly: stable at any
    `precision`, and stationary exactly where it balances the gradient."""
    mean = F(_MEAN_DECAY) * mean + F(1 - _MEAN_DECAY) * gradient
    square = F(_SQUARE_DECAY) * square + F(1 - _SQUARE_DECAY) * gradient * gradient
    step = rate / (sqrt(square) + F(1e-8))
    return (value + step * mean) / (F(1) + step * precision), mean, square
