import numpy as np
import pytest
from programs import pack_features, plane_table, unpack_features
from scipy import ndimage

from drmime.backends.base import Launch
from drmime.kernels.correlation import (
    ORIENTATION_MAP,
    Correlation,
    correlate_orientations,
    get_correlation_scratch_size,
)


@pytest.mark.parametrize("bits", [4, 5, 7])
def test_peaks_agree_with_numpy(backend, bits, sized):
    bits = sized(bits, 4)
    side, shifts = 1 << bits, [(3.3, -2), (-4, 1.6)]
    scene = 4 * ndimage.gaussian_filter(np.random.default_rng(bits).normal(size=(3, side + 21, side + 23)), (0, 1, 1))
    words = pack_features(1, scene)
    orientation_maps = np.zeros(3, ORIENTATION_MAP)
    orientation_maps["to_plane"] = [(1, 0, 10 - x, 0, 1, 10 - y) for x, y in [(0, 0), *shifts]]
    orientation_maps["rotation"] = (0, -1, 1, 0)

    reversed_bits = [int(f"{index:0{bits}b}"[::-1], 2) for index in range(side)]
    angles, response = 2 * np.pi * np.arange(side // 2) / side, np.exp(-200 * np.fft.fftfreq(side) ** 2)
    tables = np.concatenate([np.cos(angles), np.sin(angles), response[reversed_bits]], dtype=np.float32)
    arrays = map(backend.upload, (*plane_table([words]), orientation_maps))
    results = backend.empty(2 * side**2, np.float32), backend.empty(6, np.float32)
    work = Correlation(*arrays, 0, True, bits, backend.upload(tables), *results)
    backend.run(Launch(correlate_orientations, 1, get_correlation_scratch_size(side)), work)
    backend.run(
        Launch(correlate_orientations, 2, get_correlation_scratch_size(side)), work._replace(first=1, fixed=False)
    )

    _, (_, cosine, sine) = unpack_features(words)

    def spectrum(x, y):
        return np.fft.fft2(ndimage.shift(cosine + 1j * sine, (y - 10, x - 10), order=1)[:side, :side])

    kept = spectrum(0, 0) * (1 - np.outer(response, response)) ** 2
    for (height, *found), shift in zip(backend.download(work.peaks).reshape(2, 3), shifts, strict=True):
        surface = np.fft.fftshift(np.fft.ifft2(spectrum(*shift) * kept.conj()).real)
        row, column = np.unravel_index(surface.argmax(), surface.shape)
        lines = surface[row, column - 1 : column + 2], surface[row - 1 : row + 2, column]
        summit = [-b / (2 * a) for a, b, _ in (np.polyfit([-1, 0, 1], line, 2) for line in lines)]
        assert height == pytest.approx(surface.max() / np.sqrt(np.mean(surface**2)), rel=1e-4)
        np.testing.assert_allclose(found, np.add(summit, (column, row)) - side // 2, atol=1e-3)
        np.testing.assert_allclose(found, shift, atol=0.3)
