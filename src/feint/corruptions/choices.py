"""From what a user names to corruptions, each at one severity."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar

from torch import Tensor

from feint.core import plugins
from feint.core.attacks.transform import Scene
from feint.core.errors import InputError
from feint.core.parts import split_choice
from feint.core.user_code import name_of
from feint.corruptions import blur, digital, noise, weather
from feint.corruptions.base import CORRUPTIONS, SEVERITIES, Corruption

ALEXNET_ERRORS = {
    noise.GaussianNoise.name: 0.886428,
    noise.ShotNoise.name: 0.894468,
    noise.ImpulseNoise.name: 0.922640,
    blur.DefocusBlur.name: 0.819880,
    blur.GlassBlur.name: 0.826268,
    blur.MotionBlur.name: 0.785948,
    blur.ZoomBlur.name: 0.798360,
    weather.Snow.name: 0.866816,
    weather.Frost.name: 0.826572,
    weather.Fog.name: 0.819324,
    weather.Brightness.name: 0.564592,
    digital.Contrast.name: 0.853204,
    digital.Elastic.name: 0.646056,
    digital.Pixelate.name: 0.717840,
    digital.Jpeg.name: 0.606500,
}
"""On ImageNet-C, in its order. mCE divides by them."""
_PUBLISHED = {"elastic-transform": digital.Elastic.name, "jpeg-compression": digital.Jpeg.name}


def chosen(choice: Any) -> list[Corruption]:
    """A name, ``all``, a table, a `Corruption` or a function of images. Without a severity it is all five."""
    if isinstance(choice, Corruption):
        return _at_severities(choice)
    if callable(choice) and not isinstance(choice, type):
        return _at_severities(_from_function(choice)())
    if not isinstance(choice, str | Mapping):
        raise InputError(f"a corruption is a name, a function or a feint.Corruption instance, not {choice!r}")
    options = split_choice(choice) if isinstance(choice, str) else dict(choice)
    name = str(options.pop("name", ""))
    if plugins.REFERENCE.fullmatch(name):
        own = plugins.resolve(name)
        parts = [
            _from_function(own).parse(options, name)
            if inspect.isfunction(own)
            else CORRUPTIONS.create(options | {"name": name})
        ]
    else:
        name = re.sub("[_ ]", "-", name.lower())
        names = ALEXNET_ERRORS if name == "all" else [_PUBLISHED.get(name, name)]
        parts = [CORRUPTIONS.create(options | {"name": each}) for each in names]
    return [each for part in parts for each in _at_severities(part)]


def _at_severities(corruption: Corruption) -> list[Corruption]:
    if corruption.eps is not None or corruption.norm:
        raise InputError(f"corruption '{corruption.name}' has no budget; give it a severity from 1 to 5")
    if corruption.severity > (count := min(len(corruption.by_severity), len(SEVERITIES))):
        if "severity" in corruption.model_fields_set:
            raise InputError(f"corruption '{corruption.name}' has no severity above {count}")
    elif "severity" in corruption.model_fields_set:
        return [corruption]
    return [corruption.with_options({"severity": severity}) for severity in SEVERITIES[:count]]


@cache
def _from_function(function: Callable[..., Tensor]) -> type[Corruption]:
    graded = "severity" in inspect.signature(getattr(function, "forward", function)).parameters
    graded &= "severity" not in getattr(function, "keywords", ())  # a partial has fixed it

    class Own(Corruption):
        name = name_of(function)
        by_severity = SEVERITIES[: None if graded else 1]
        __module__ = "user"
        source: ClassVar[Any] = staticmethod(function)

        def transform(self, images: Tensor, scene: Scene) -> Tensor:
            return function(images, severity=self.severity) if graded else function(images)

    return Own
