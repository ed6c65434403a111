"""Input defences: changes made to every image before a model sees it."""

from feint.defences.filters import Contrast, Denoise, Gaussian, Lowpass, Median
from feint.defences.resizing import RandomResize, RandomResizeAndPad
from feint.defences.rounding import BitDepth, Jpeg

DEFENCES = (Jpeg, BitDepth, Median, Gaussian, Denoise, Contrast, Lowpass, RandomResize)
"""These leave every pixel in its place, so they suit boxes and flow too."""

FOR_CLASSIFIERS = (RandomResizeAndPad,)
"""These move the picture. For a classifier they replace their namesakes."""
