"""A recording as Whisper's log-mel spectrogram."""

from pathlib import Path

import numpy as np
from scipy.signal import get_window, resample_poly

from execubench.models.arrays import Array
from execubench.models.media.sound_files import read_sound

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
# In powers of ten.
DYNAMIC_RANGE = 8
# Slaney's mel scale is linear up to 1 kHz, and logarithmic above.
BREAK_HZ = 1000
BREAK_MEL = 15
LOG_STEP = np.log(6.4) / 27


def read_samples(file: Path, frames: int) -> Array:
    """Read a recording as one channel at 16 kHz. It must fit into so many frames."""
    sound, rate = read_sound(file, frames * HOP_SAMPLES / SAMPLE_RATE)
    samples: Array = resample_poly(sound, SAMPLE_RATE, rate)
    return samples


def log_mel(samples: Array, bins: int, frames: int) -> Array:
    """Return the spectrogram of samples that are filled up with silence, as bins by frames."""
    filled = np.pad(samples, (0, frames * HOP_SAMPLES - len(samples)))
    centred = np.pad(filled, WINDOW_SAMPLES // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(centred, WINDOW_SAMPLES)[::HOP_SAMPLES][:frames]
    power = np.abs(np.fft.rfft(windows * get_window("hann", WINDOW_SAMPLES))) ** 2
    logs = np.log10(np.maximum(_mel_filters(bins) @ power.T, 1e-10))
    scaled: Array = (np.maximum(logs, logs.max() - DYNAMIC_RANGE) + 4) / 4
    return scaled


def _mel_filters(bins: int) -> Array:
    """Return triangular filters of equal area, evenly spaced on the mel scale."""
    mels = np.linspace(0, BREAK_MEL + np.log(SAMPLE_RATE / 2 / BREAK_HZ) / LOG_STEP, bins + 2)
    edges = np.where(mels < BREAK_MEL, mels * BREAK_HZ / BREAK_MEL, BREAK_HZ * np.exp(LOG_STEP * (mels - BREAK_MEL)))
    frequencies = np.fft.rfftfreq(WINDOW_SAMPLES, 1 / SAMPLE_RATE)
    triangles = [edges[index : index + 3] for index in range(bins)]
    return np.array([np.interp(frequencies, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles])
