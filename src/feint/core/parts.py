"""The one way to name and configure a part: ``name:key=value,key=value``, a table, or an instance."""

import inspect
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator

from feint.core import plugins
from feint.core.errors import InputError, unknown
from feint.core.keys import PartKey
from feint.core.user_code import state_digest

LIMITS = {"steps": 1_000_000, "queries": 100_000, "restarts": 10_000}
"""Searches lay these out before they start, so a slip of some zeros would exhaust memory."""


def parse_number(value: Any) -> Any:
    """Let a number be typed as a fraction, such as ``4/255``."""
    if not isinstance(value, str):
        return value
    numerator, slash, denominator = value.partition("/")
    try:
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"'{value}' is not a number or a fraction such as 4/255") from None


Number = Annotated[float, BeforeValidator(parse_number)]


def given_once(
    options: Iterable[tuple[str, Any]], where: str = "", aliases: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Options under their usual names. Of one that is given twice, neither value is taken."""
    spelt: dict[str, tuple[str, Any]] = {}
    for key, value in options:
        name = key.lower().replace("-", "_")
        if (name := aliases.get(name, name)) in spelt:
            raise InputError(
                f"{where}{': ' if where else ''}both '{spelt[name][0]}' and '{key}' are given; keep one"
            )
        spelt[name] = key, value
    return {name: value for name, (_, value) in spelt.items()}


class Settings(BaseModel):
    """Validated, immutable options. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any], where: str = "") -> Self:
        """Validate users' options; a mistake becomes an `InputError` that says where it is."""
        known = {field.alias or name: name for name, field in cls.model_fields.items()}
        options = given_once(options.items(), where)
        prefix = f"{where}: " if where else ""
        for key in options.keys() - known.keys():
            raise InputError(prefix + str(unknown("option", key, known)))
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"][:2])
            message = first["msg"].removeprefix("Value error, ")
            if first["type"] not in ("value_error", "missing"):
                message += f", not {first['input']!r}"
            raise InputError(f"{prefix}{path[1:]}{': ' if path else ''}{message}") from error


class Part(Settings):
    """Something a user picks by name, such as an attack or a defence."""

    name: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def with_options(self, options: Mapping[str, Any], where: str = "") -> Self:
        """A copy with some options changed, which keeps whatever else the instance holds."""
        if not options:
            return self
        fields = {name: getattr(self, name) for name in self.model_fields_set}
        checked = self.parse(fields | dict(options), where)
        return self.model_copy(update={name: getattr(checked, name) for name in checked.model_fields_set})

    @field_validator(*LIMITS, check_fields=False)
    @classmethod
    def _within_limit(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int) and value > (limit := LIMITS[str(info.field_name)]):
            raise ValueError(f"{value:,} is over the limit of {limit:,}")
        return value

    @property
    def built_in(self) -> bool:
        return type(self).__module__.startswith("feint.")

    @property
    def settings(self) -> dict[str, Any]:
        """All its options as JSON, except the budget."""
        return self.model_dump(mode="json", exclude={"eps", "norm"}, fallback=_described)

    @property
    def key(self) -> PartKey:
        changed = self.model_dump(
            mode="json", exclude_defaults=True, exclude={"eps", "norm"}, fallback=_described
        )
        return PartKey(name=self.name, options=changed)

    @property
    def label(self) -> str:
        """The part as one would type it, with only the options that differ from the defaults."""
        return self.label_with(())

    def label_with(self, shown: Iterable[str]) -> str:
        """The same with some options that may be at their defaults."""
        options = self.typed([*shown, *self.key.options])
        return f"{self.name}:{options}" if options else self.name

    def typed(self, options: Container[str]) -> str:
        return ",".join(f"{key}={_typed(value)}" for key, value in self.settings.items() if key in options)

    @classmethod
    def summary(cls) -> str:
        return (inspect.getdoc(cls) or "").partition("\n")[0]


def _described(value: object) -> str:
    """What stands in JSON for an option such as a tensor or a function."""
    return f"{type(value).__name__}-{state_digest(value)[:8]}"


def _typed(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_typed, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6g}" if isinstance(value, float) else str(value)


P = TypeVar("P", bound=Part)
Choice = str | Mapping[str, Any] | Part


def split_choice(text: str) -> dict[str, Any]:
    """``pgd:steps=4`` as the table ``{"name": "pgd", "steps": "4"}``. A value may itself hold commas."""
    name, *rest = re.split(r":(?=\s*[\w-]+\s*=)", text, maxsplit=1)
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*[\w-]+\s*=)", rest[0])] if rest else []
    options = given_once(((key.strip(), value.strip()) for key, _, value in pairs), f"'{text}'")
    return {**options, "name": name.strip()}


class Registry(Generic[P]):
    """The parts of one kind, by name."""

    def __init__(self, kind: str, base: type[P], *parts: type[P]) -> None:
        self.kind, self.base = kind, base
        self._parts = {part.name: part for part in parts}

    def add(self, part: type[P]) -> Any:
        """Register a class; use as a decorator."""
        self._parts[part.name] = part
        return part

    def __iter__(self) -> Iterator[type[P]]:
        return iter(self._parts.values())

    def create(self, choice: Choice, **extra: Any) -> P:
        """Build a part. Its name is a registered one, or ``file.py:Class`` for a user's own."""
        if isinstance(choice, Part):
            part, options = type(choice), {}
        else:
            options = split_choice(choice) if isinstance(choice, str) else dict(choice)
            part = self._find(str(options.pop("name", "")))
        if not (isinstance(part, type) and issubclass(part, self.base)):
            raise InputError(f"{self.kind} '{choice}' must be a subclass of {self.base.__name__}")
        where = f"{self.kind} '{part.name}'"
        return (
            choice.with_options(extra, where)
            if isinstance(choice, self.base)
            else part.parse(options | extra, where)
        )

    def _find(self, name: str) -> Any:
        if name.lower() in self._parts:
            return self._parts[name.lower()]
        if name.partition(":")[0].lower() in self._parts:
            raise InputError(f"{self.kind} '{name}': write options as key=value")
        if plugins.REFERENCE.fullmatch(name):
            return plugins.resolve(name)
        raise unknown(self.kind, name, self._parts)
