"""A user's module or function as a defence."""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn

from feint.core import plugins
from feint.core.engine.devices import in_eval_mode
from feint.core.errors import InputError
from feint.core.randomness import seeded
from feint.core.task import Defence
from feint.core.user_code import name_of


def as_defence(choice: Any) -> Any:
    """`choice` itself, unless it is a module, a function of images, or a reference to either."""
    if isinstance(choice, dict) and choice.keys() == {"name"}:
        choice = choice["name"]
    if isinstance(choice, str) and plugins.REFERENCE.fullmatch(choice):
        named = plugins.resolve(choice)
        if not (isinstance(named, type) and issubclass(named, Defence)):
            takes_images = inspect.isfunction(named) and inspect.signature(named).parameters
            return _wrapping(named if takes_images else _built(choice, named))()
    plain = callable(choice) and not isinstance(choice, Defence | type)
    return _wrapping(choice)() if plain else choice


@cache
def _built(reference: str, _: object) -> nn.Module:
    with seeded("defence"):
        return plugins.build(reference, nn.Module)


def _wrapping(given: Callable[[Tensor], Tensor]) -> type[Defence]:
    function = given
    if isinstance(given, nn.Module):
        function = in_eval_mode(copy.deepcopy(given)).float().requires_grad_(False)

    class Own(Defence):
        name = name_of(given)
        __module__ = "user"
        differentiable = True  # where it is not, `auto` finds that out as it does for a model
        source: ClassVar[Any] = staticmethod(function)

        def transform(self, images: Tensor) -> Tensor:
            placed = function.to(images.device) if isinstance(function, nn.Module) else function
            changed = placed(images.clone())
            if not isinstance(changed, Tensor) or changed.shape != images.shape:
                raise InputError(f"the defence {self.name} must return a tensor shaped like its images")
            return changed

    return Own
