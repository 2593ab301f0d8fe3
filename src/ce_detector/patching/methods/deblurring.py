"""Estimates a camera's blur and noise from its frames, and designs the filter that inverts them.

The ground's power spectrum follows a power law. Deviations from it are modelled as Gaussian blur
and linear motion blur, and its floor as noise. The zeros of the motion blur's response give its
length and direction.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

_WINDOW_SIZE = 64
_MAX_WINDOWS_PER_FRAME = 48
_FREQUENCY_Y, _FREQUENCY_X = np.meshgrid(
    np.fft.fftfreq(_WINDOW_SIZE), np.fft.rfftfreq(_WINDOW_SIZE), indexing="ij"
)
_RADIAL_FREQUENCY = np.maximum(np.hypot(_FREQUENCY_X, _FREQUENCY_Y), 1 / _WINDOW_SIZE)
_FIT_MASK = _RADIAL_FREQUENCY > 2.5 / _WINDOW_SIZE  # Spectral leakage distorts lower frequencies.
_TARGET_BLUR_SIGMA = 0.4  # In pixels. The filter keeps this much blur, as a good camera has.
_INITIAL_MOTION_BLUR_LENGTHS = (0.5, 3, 4.5, 6, 8, 10, 13, 16)
_PARAMETER_BOUNDS = [-30, 1.8, -30, 0, -30, -30], [30, 2.6, 30, 6, 30, 30]


@dataclass(frozen=True)
class BlurModel:
    log_power: float
    spectral_slope: float
    log_noise: float
    blur_sigma: float
    """Sigma of the Gaussian, in pixels."""
    motion_blur_x: float
    motion_blur_y: float

    def compute_spectra(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The ground's power spectrum, the signed frequency response, and the noise power."""
        ground_power = np.exp(self.log_power) * (10 * _RADIAL_FREQUENCY) ** -self.spectral_slope
        response = _compute_gaussian_response(self.blur_sigma) * np.sinc(
            _FREQUENCY_X * self.motion_blur_x + _FREQUENCY_Y * self.motion_blur_y
        )
        return ground_power, response, float(np.exp(self.log_noise))

    def compute_wiener_kernel(self, noise_factor: float) -> np.ndarray:
        """The Wiener filter's kernel for `noise_factor` times the estimated noise power."""
        ground_power, response, noise = self.compute_spectra()
        radius = int(
            np.clip(np.hypot(self.motion_blur_x, self.motion_blur_y) + 3 * self.blur_sigma, 2, 7)
        )
        autocorrelation = np.fft.irfft2(ground_power * response**2 + noise_factor * noise)
        cross_correlation = np.fft.irfft2(
            ground_power
            * response
            * _compute_gaussian_response(min(self.blur_sigma, _TARGET_BLUR_SIGMA))
        )
        y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
        taps = np.linalg.lstsq(
            autocorrelation[y[:, None] - y, x[:, None] - x], cross_correlation[y, x], rcond=None
        )[0]
        return (taps / taps.sum()).reshape(2 * radius + 1, -1).astype(np.float32)


def estimate_blur_model(images: Sequence[np.ndarray]) -> BlurModel | None:
    """Returns None if every image is smaller than `_WINDOW_SIZE` pixels on a side."""
    spectra = [
        _compute_power_spectrum(image) for image in images if min(image.shape[:2]) >= _WINDOW_SIZE
    ]
    if not spectra:
        return None
    measured = np.log(np.mean(spectra, 0) + 1e-3)

    def compute_residuals(values: Sequence[float]) -> np.ndarray:
        ground_power, response, noise = BlurModel(*values).compute_spectra()
        predicted = np.log(ground_power * response**2 + noise)
        return ((predicted - measured) / _RADIAL_FREQUENCY**0.5)[_FIT_MASK]

    power = measured[np.abs(_RADIAL_FREQUENCY - 0.05) < 0.01].mean() - 2.3 * np.log(2)
    noise = measured[_RADIAL_FREQUENCY > 0.45].mean() - 0.3

    def find_initial_parameters(length: float) -> Sequence[float]:
        candidates = (
            (power, 2.3, noise, blur, length * np.cos(angle), length * np.sin(angle))
            for blur in (0.3, 1, 2)
            for angle in np.linspace(0, np.pi, 24, endpoint=False)
        )
        return min(candidates, key=lambda values: np.square(compute_residuals(values)).sum())

    # Start from every length, because half the true length is a local minimum too.
    fits = [
        least_squares(
            compute_residuals,
            find_initial_parameters(length),
            bounds=_PARAMETER_BOUNDS,
            max_nfev=30,
        )
        for length in _INITIAL_MOTION_BLUR_LENGTHS
    ]
    return BlurModel(*min(fits, key=lambda fit: fit.cost).x.tolist())


def _compute_power_spectrum(image: np.ndarray) -> np.ndarray:
    row_count, column_count = (side // _WINDOW_SIZE for side in image.shape[:2])
    grid = image[: row_count * _WINDOW_SIZE, : column_count * _WINDOW_SIZE].reshape(
        row_count, _WINDOW_SIZE, column_count, _WINDOW_SIZE, 3
    )
    window_indices = np.unique(
        np.linspace(0, row_count * column_count - 1, _MAX_WINDOWS_PER_FRAME).astype(int)
    )
    blocks = (
        grid[window_indices // column_count, :, window_indices % column_count]
        .astype(np.float32)
        .mean(3)
    )
    window = np.outer(np.hanning(_WINDOW_SIZE), np.hanning(_WINDOW_SIZE))
    spectra = np.fft.rfft2((blocks - blocks.mean((1, 2), keepdims=True)) * window)
    return np.asarray(np.square(np.abs(spectra)).mean(0) / np.square(window).sum())


def _compute_gaussian_response(sigma: float) -> np.ndarray:
    return np.asarray(np.exp(-2 * (np.pi * sigma * _RADIAL_FREQUENCY) ** 2))
