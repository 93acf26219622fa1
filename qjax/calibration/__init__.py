"""Quantizing with the help of sample texts: GPTQ, static input scales, and the scales of an fp8 cache."""

from qjax.calibration.layers import calibrate
from qjax.calibration.texts import read_texts

__all__ = ["calibrate", "read_texts"]
