"""Whisper's log-mel spectrogram, which later audio towers use too."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SAMPLE_RATE, WINDOW, HOP = 16000, 400, 160
BLOCK_FRAMES = 1000  # at once, which bounds the memory


@cache
def _filters(num_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each one's few frequencies and their weights, [taps, bins]. A dense product would start BLAS's threads."""
    from transformers.audio_utils import mel_filter_bank

    dense = mel_filter_bank(WINDOW // 2 + 1, num_bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
    frequencies = np.argsort(-dense, 0)[: (dense > 0).sum(0).max()]
    return frequencies, np.take_along_axis(dense, frequencies, 0).astype(np.float32)


def log_mel(samples: np.ndarray, num_bins: int, least_samples: int = WINDOW) -> np.ndarray:
    """float32 [samples // HOP, bins]. Silence is added to a clip of fewer than `least_samples`."""
    samples = np.pad(samples, (0, max(0, least_samples - len(samples))))
    frames = sliding_window_view(np.pad(samples, WINDOW // 2, "reflect"), WINDOW)[::HOP][:-1]
    hann, mel = np.hanning(WINDOW + 1)[:-1], np.empty((len(frames), num_bins), np.float32)
    frequencies, weights = _filters(num_bins)
    for first in range(0, len(frames), BLOCK_FRAMES):
        spectrum = np.fft.rfft(frames[first : first + BLOCK_FRAMES] * hann)
        power = (spectrum.real**2 + spectrum.imag**2).T.astype(np.float32, order="C")
        filtered = np.einsum("tbf,tb->bf", power[frequencies], weights)
        mel[first : first + BLOCK_FRAMES] = np.log10(np.maximum(filtered, 1e-10)).T
    return (np.maximum(mel, mel.max() - 8) + 4) / 4
