"""Tracking as a task."""

from pathlib import Path
from typing import Any, ClassVar

from feint.core.parts import Registry
from feint.core.specs import DataSpec
from feint.core.task import Attack, Task


def _unfinished(*args: Any, **options: Any) -> Any:
    raise NotImplementedError("tracking is not built yet")


class Tracking(Task):
    name = "tracking"
    models: ClassVar = dict.fromkeys(("transt", "mixformer", "vittrack", "nanotrack", "correlation"), "")
    attacks = Registry("attack", Attack)
    metrics: ClassVar = {}
    default_eps: ClassVar = {"linf": 10 / 255}

    def claims_model(self, model: object) -> bool:
        return all(callable(getattr(model, method, None)) for method in ("init", "update"))

    def claims_data(self, spec: DataSpec) -> bool:
        return spec.box is not None or (
            isinstance(spec.path, str | Path) and any(Path(spec.path).glob("*/groundtruth*.txt"))
        )

    load_model = open_data = defend = trial = summarise = score = figures = _unfinished


TASK = Tracking()
