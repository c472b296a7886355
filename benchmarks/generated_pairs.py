"""Large photographic pairs for benchmarks that need no outside data."""

import numpy as np
from PIL import Image
from skimage import data

_ROTATION_DEGREES = (12, -7, 3, -15)


def make_pairs(side, count=1):
    """A retina photograph with rotated, translated copies, all with sensor noise. At most four pairs are distinct."""
    photograph = Image.fromarray(data.retina())
    noise = np.random.default_rng(0).integers(0, 20, (side + 64, side, 3), np.uint8)

    def render_image(image, noise_offset):
        pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
        return pixels + np.minimum(noise[noise_offset : noise_offset + side], 255 - pixels) * (pixels > 5)

    fixed, shift = render_image(photograph, 0), (photograph.width // 50, -photograph.width // 70)
    # Each copy's noise is mirrored, since noise that two images share would be a match of its own.
    noise = noise[::-1]
    moving = [
        render_image(photograph.rotate(angle, Image.Resampling.BILINEAR, translate=shift), 16 * index)
        for index, angle in enumerate(_ROTATION_DEGREES[:count])
    ]
    return [(fixed, moving[index % len(moving)]) for index in range(count)]
