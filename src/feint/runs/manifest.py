"""``study.json``: the resolved study. With the store, it is all that a summary is made from."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from feint.core.errors import InputError
from feint.core.io.files import safe_name, write_text
from feint.core.keys import PartKey, ThreatKey, show_budget
from feint.core.summary import FORMAT, MANIFEST_FILE, Access, Role


class JobKey(BaseModel, frozen=True):
    """What makes two jobs the same."""

    model: str
    defence: PartKey | None
    data: str
    attack: PartKey
    threat: ThreatKey
    source: str | None = None
    """The model that the attack is run on, without a defence, if that is not the one judged."""


class JobSpec(BaseModel):
    """A job as the run folder knows it."""

    id: str
    """Its name in the store."""
    key: JobKey
    role: Role
    task: str
    study: int = 0
    """Its position among the studies that share a run."""
    attack: str
    defence: str | None
    """The labels of the two, as the user typed them."""
    settings: dict[str, Any]
    goal: dict[str, str] = {}
    access: Access | None = None
    count: int = 0
    """The examples that it covers."""
    labelled: bool = True
    notes: list[str] = []
    names: dict[str, str] = {}
    """What the results call its ``model``, ``data``, ``attack`` or ``defence``, where that differs."""
    saves: list[str] = []

    def name_of(self, what: Literal["model", "data", "attack", "defence"]) -> str:
        return self.names.get(what) or getattr(self.key if what in ("model", "data") else self, what) or ""

    @property
    def folders(self) -> dict[str, str]:
        return {kind: f"{kind}/{self.folder_name}" for kind in self.saves}

    @property
    def title(self) -> str:
        """The model with its defence, and the data."""
        behind = f" with {self.name_of('defence')}" if self.defence else ""
        return f"{self.name_of('model')}{behind} on {self.name_of('data')}"

    @property
    def attacks(self) -> bool:
        return self.key.attack.name != "none" and self.role != "corruption"

    @property
    def asked_for(self) -> bool:
        """False for the jobs that only put others in perspective."""
        return self.role in ("direct", "transfer", "proof", "corruption")

    @property
    def subject(self) -> object:
        """The model that is judged, and on what."""
        return self.key.model, self.key.defence, self.key.data

    @property
    def victim(self) -> str:
        return f"{self.key.model} + {self.defence}" if self.defence else self.key.model

    @property
    def description(self) -> str:
        key = self.key
        budget = (
            f" at {show_budget(key.threat.norm, key.threat.eps, masked=bool(key.threat.mask))}"
            if self.attacks
            else ""
        )
        budget += f" at severity {self.settings['severity']}" if self.role == "corruption" else ""
        origin = f" from {key.source}" if key.source else ""
        return f"{self.name_of('attack')}{budget}{origin} against {self.title}"

    @property
    def folder_name(self) -> str:
        strength = self.settings["severity"] if self.role == "corruption" else self.key.threat.eps
        words = f"{self.victim} {self.attack} {strength:.3g}"
        return safe_name(
            f"{''.join(c if c.isalnum() or c in '._' else '-' for c in words)[-80:]}-{self.id[:6]}"
        )


class RunManifest(BaseModel):
    format: int = FORMAT
    jobs: list[JobSpec]
    facts: dict[str, Any] = {}
    """Whatever shapes a result, under the name that a refusal gives it."""
    behaviour: dict[str, list[list[float]]] = {}
    """A summary of each model's outputs, by which it is recognised."""
    examples: dict[str, int] = {}
    shard_sizes: dict[str, int] = {}
    gates: list[str] = []
    title: str = ""
    command: str = ""
    seed: int = 0
    environment: dict[str, str] = {}

    def write(self, folder: Path) -> None:
        write_text(folder / MANIFEST_FILE, self.model_dump_json(indent=1))


def read_manifest(folder: Path) -> RunManifest | dict[str, Any]:
    """The folder's manifest, or the plain content of one in format 1."""
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            return RunManifest.model_validate(content) if content["format"] == FORMAT else content
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {path} ({str(error).splitlines()[0]}); restore it") from error
    raise InputError(f"{folder} has format {content['format']}, which needs a newer feint")
