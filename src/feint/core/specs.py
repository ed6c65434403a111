"""How a user names a model and a data set."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from feint.core.errors import InputError
from feint.core.parts import Settings


def listed(value: Any) -> Any:
    """Let a list be typed as ``a,b,c`` or as a single item."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _size(value: Any) -> Any:
    sides = listed(value.lower().replace("x", ",") if isinstance(value, str) else value)
    return [*sides, *sides] if len(sides) == 1 else sides


def _statistics(value: Any) -> Any:
    if value is False or str(value).lower() in ("false", "none"):
        return False
    if str(value).lower() == "imagenet":
        return IMAGENET
    if isinstance(value, str):
        numbers = listed(value.replace(";", ",").replace(":", ","))
        return numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    return [listed(part.tolist() if hasattr(part, "tolist") else part) for part in listed(value)]


IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_Means = Annotated[tuple[float, ...], Field(min_length=1)]
_Deviations = Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1)]
_Side = Annotated[int, Field(gt=0)]


class ModelSpec(Settings):
    model: Any
    """A MODEL string, or from Python the model itself."""
    name: str | None = None
    """What tables call it."""
    weights: Path | None = None
    size: Annotated[tuple[_Side, _Side], BeforeValidator(_size)] | None = None
    """Height and width of the model's input."""
    classes: Path | list[str] | None = None
    normalize: Annotated[tuple[_Means, _Deviations] | Literal[False], BeforeValidator(_statistics)] | None = (
        None
    )
    options: dict[str, Any] = Field(default_factory=dict)
    """Settings particular to the model, such as RAFT's ``iterations``."""

    @field_validator("classes")
    @classmethod
    def _some_classes(cls, classes: Any) -> Any:
        if classes == []:
            raise ValueError("the list of classes is empty")
        return classes

    @property
    def label(self) -> str:
        return self.name or (
            str(self.model) if isinstance(self.model, str | Path) else type(self.model).__name__
        )


class DataSpec(Settings):
    path: Any
    """A file or folder, or from Python the data itself."""
    name: str | None = None
    split: str | None = None
    """The part to use, where the data set has several."""
    labels: Path | None = None
    """A label file for a flat folder of photos, or a folder of label maps for flow."""
    label_column: str | None = None
    """The column of a list, or the entry of an example, that holds the class."""
    label_order: Literal["names", "index", "from-1", "background", "sorted"] | None = None
    """How classes stand for a model's outputs."""
    box: Annotated[tuple[float, float, float, float], BeforeValidator(listed)] | None = None
    """The target in a video's first frame: left, top, width, height."""

    def refuse(self, *options: str, because: str) -> None:
        """Refuse any of these options that was given, since it would have no effect."""
        for option in (option for option in options if getattr(self, option) is not None):
            raise InputError(f"--{option.replace('_', '-')} does not apply: {because}")

    @property
    def label(self) -> str:
        if self.name:
            return self.name
        return (
            Path(self.path).resolve().name if isinstance(self.path, Path | str) else type(self.path).__name__
        )
