"""What to evaluate: models, data sets, defences, attacks and budgets."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from feint.core.engine.precision import PLANS
from feint.core.errors import InputError
from feint.core.io.files import read_text
from feint.core.parts import Number, Settings, given_once
from feint.core.specs import DataSpec, ModelSpec, listed
from feint.core.threats import Norm


class StudyModel(ModelSpec):
    train: dict[str, Any] | None = None
    """A training recipe; the model is trained on the study's first data set and then evaluated."""


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _table(spec: type[Settings], key: str) -> BeforeValidator:
    def parse(value: Any) -> Any:
        return (
            value
            if isinstance(value, spec)
            else spec.parse(value if isinstance(value, dict) else {key: value})
        )

    return BeforeValidator(parse)


def split_budgets(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\s*(0,\d+[,; ]*)+|\s*\d+,0\d+\s*", value):
        whole, _, decimals = value.strip().partition(",")
        raise ValueError(
            f"'{value}' may be a list or have a decimal comma; write {whole}.{decimals} for one budget, "
            f"or {whole}.0,{decimals} for a list"
        )
    return listed(value)


def _plan(name: str) -> str:
    if name not in ("auto", *PLANS):
        raise ValueError(f"choose from auto, fp32 and bf16, not '{name}'")
    return name


_Many = BeforeValidator(as_list)


class Study(Settings):
    title: str = ""
    models: Annotated[list[Annotated[StudyModel, _table(StudyModel, "model")]], Field(min_length=1), _Many]
    data: Annotated[list[Annotated[DataSpec, _table(DataSpec, "path")]], Field(min_length=1), _Many]
    attacks: Annotated[list[Any], Field(min_length=1), _Many] = ["auto"]  # noqa: RUF012
    defences: Annotated[list[Any], _Many] = []  # noqa: RUF012
    certify: Any = None
    """A method of proof."""
    corruptions: Annotated[list[Any], _Many] = []  # noqa: RUF012
    mask: Any = None
    """A picture, or from Python an array, that is white where attacks may change pixels."""
    eps: Annotated[list[Number], BeforeValidator(split_budgets)] = []  # noqa: RUF012
    norm: Annotated[Norm, BeforeValidator(lambda name: str(name).lower())] | None = None
    task: str | None = None
    limit: PositiveInt | None = None
    attack_limit: PositiveInt | None = None
    transfer_limit: PositiveInt | None = None
    transfer: bool | list[str | list[str]] = False
    """Try each model's examples, or those of the models named, on the others. An inner list is one source."""
    seed: int = 0
    quantize: bool = False
    save_images: bool = False
    save_tensors: bool = False
    save_video: bool = False
    fail_under: Number | None = None
    fail_over: Number | None = None
    require: Annotated[list[str], _Many] = []  # noqa: RUF012
    device: str | None = None
    precision: Annotated[str, AfterValidator(_plan)] = "auto"
    batch_size: PositiveInt | None = None
    workers: PositiveInt | None = None
    ray: str | None = None
    folder: Path = Path()
    """Where relative paths start."""

    @property
    def on_grid(self) -> bool:
        return self.quantize or self.save_images or self.save_video

    @property
    def saves(self) -> bool:
        return self.save_images or self.save_tensors or self.save_video

    @property
    def chosen_attacks(self) -> list[Any]:
        """Corruptions alone come with no attack, unless something asks for one."""
        asked = (
            "attacks" in self.model_fields_set
            or self.eps
            or self.norm
            or self.certify
            or self.transfer
            or self.mask is not None
        )
        return self.attacks if asked or not self.corruptions else ["none"]

    @property
    def sources(self) -> dict[str, list[str]]:
        """For transfer, each source's name and its models."""
        named = (
            self.transfer
            if isinstance(self.transfer, list)
            else [m.label for m in self.models] * self.transfer
        )
        return {" + ".join(group): group for group in map(as_list, named)}

    def locate(self, path: Path | str) -> Path:
        return Path(os.path.normpath(self.folder / Path(path).expanduser()))

    def locate_code(self, name: Any) -> Any:
        """A name with the file in it, if it has one, located."""
        if isinstance(name, str) and ".py:" in name:
            file, _, rest = name.partition(".py:")
            return f"{self.locate(file + '.py')}:{rest}"
        return name

    def model_spec(self, model: StudyModel) -> ModelSpec:
        named = self.locate_code(model.model)
        if isinstance(named, str | Path) and (
            str(named).lower().endswith(".onnx") or (self.locate(named) / "summary.json").is_file()
        ):
            named = str(self.locate(named))
        paths = {
            key: self.locate(value) for key, value in model if key != "model" and isinstance(value, Path)
        }
        fields: dict[str, Any] = {key: value for key, value in model if key != "train"}
        fields.update(paths, model=named, name=model.label)
        return ModelSpec.model_construct(**fields)

    def data_spec(self, data: DataSpec) -> DataSpec:
        if not isinstance(data.path, str | Path):
            return data
        path = self.locate(data.path)
        if not path.exists():
            raise InputError(f"there is no data at {path}")
        if path.name == "images" and (path.parent / "examples.csv").exists():
            saved = sorted(path.iterdir())
            if len(saved) != 1:
                raise InputError(f"{path} holds the images of {len(saved)} results; name one of its folders")
            path = saved[0]
        return data.model_copy(update={"path": path, "labels": data.labels and self.locate(data.labels)})


_SINGULAR = {
    "model": "models",
    "corruption": "corruptions",
    "attack": "attacks",
    "defence": "defences",
    "defense": "defences",
    "defenses": "defences",
}


def parse_study(options: Mapping[str, Any], where: str = "", overrides: Mapping[str, Any] = {}) -> Study:
    given, overriding = (given_once(each.items(), where, _SINGULAR) for each in (options, overrides))
    return Study.parse(given | overriding, where)


def read_study(path: Path, **overrides: Any) -> Study:
    try:
        options = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    defaults = {"title": path.stem, "folder": path.parent}
    return parse_study(defaults | given_once(options.items(), str(path), _SINGULAR), str(path), overrides)
