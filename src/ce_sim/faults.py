"""Simulated camera faults on RGB images. Sizes are in pixels, and intensities from 0 to 255."""

import cv2
import numpy as np

_AIRLIGHT = np.array([205, 210, 225])


def add_haze(image: np.ndarray, density: float) -> np.ndarray:
    """Blend every pixel with the atmospheric light, which gets the weight `density` (0 to 1)."""
    return cv2.transform(image, np.column_stack([(1 - density) * np.eye(3), density * _AIRLIGHT]))


def add_noise(image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    return cv2.add(image, sigma * rng.standard_normal(image.shape, np.float32), dtype=cv2.CV_8U)


def apply_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def apply_motion_blur(image: np.ndarray, length_pixels: int, angle_degrees: float) -> np.ndarray:
    """Convolve with a line kernel. `length_pixels` must be odd."""
    line = np.zeros((length_pixels, length_pixels), np.float32)
    line[length_pixels // 2] = 1
    rotation_matrix = cv2.getRotationMatrix2D(
        (length_pixels // 2, length_pixels // 2), angle_degrees, 1
    )
    kernel = cv2.warpAffine(line, rotation_matrix, (length_pixels, length_pixels))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def convert_to_greyscale(image: np.ndarray, gamma: float = 1.0) -> np.ndarray:
    lookup_table = (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8)
    return cv2.cvtColor(
        cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), lookup_table), cv2.COLOR_GRAY2RGB
    )


def apply_gains(image: np.ndarray, gains: float | tuple[float, float, float]) -> np.ndarray:
    """Simulate under- or overexposure with one gain, or a colour cast with one per channel."""
    return cv2.transform(image, np.eye(3) * gains)


def simulate_thermal_band(image: np.ndarray) -> np.ndarray:
    """Approximate a thermal camera: one channel, inverted, with high contrast for vegetation."""
    channel_matrix = np.tile([-0.9, 0.5, -0.6, 255], (3, 1))
    return cv2.transform(image, channel_matrix)


def apply_jpeg_compression(image: np.ndarray, quality: int) -> np.ndarray:
    data = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR))
