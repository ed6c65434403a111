"""Image classification as a task."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from feint.classification import metrics
from feint.classification.attacks import ATTACKS
from feint.classification.attacks.base import ClassificationProblem, ClassifierAttack
from feint.classification.attacks.batch import ImageBatch, are_probabilities, sample_of
from feint.classification.attacks.masking import logarithm
from feint.classification.certifiers import CERTIFIERS, ClassifierCertifier
from feint.classification.charts import figures
from feint.classification.data.examples import Examples
from feint.classification.data.labels import wordnet_ids
from feint.classification.data.layouts import open_images
from feint.classification.direct import attacked_images
from feint.classification.evaluation import ImageEvaluation
from feint.classification.models.classifier import Classifier
from feint.classification.models.loading import MODELS, load_classifier
from feint.core.attacks.problem import Problem
from feint.core.engine import Engine
from feint.core.engine.admission import FLAT_EXAMPLES, Sample
from feint.core.engine.devices import device_of
from feint.core.ensembles import mean_output
from feint.core.errors import InputError
from feint.core.figures import Figure
from feint.core.grouping import grouped
from feint.core.io.images import require_batch
from feint.core.randomness import Dice, seeded
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate
from feint.core.summary import ClassResult
from feint.core.task import Defence, Finished, Record, Shard, Task
from feint.core.threats import Threat

SHARD_VALUES = {"cpu": 5_000_000, "cuda": 80_000_000}  # 33 and 531 photos of 224 x 224
SHARD_LIMIT = {"cpu": 500, "cuda": 4000}


class Classification(Task):
    name, unit = "classification", "images"
    models = MODELS
    attacks = ATTACKS
    certifiers = CERTIFIERS
    metrics = metrics.METRICS
    default_eps = {"linf": 4 / 255, "l2": 0.5}  # noqa: RUF012
    nested_budgets, has_positions = True, False
    evaluator = ImageEvaluation
    one_gradient = "fgsm:stop_early=false"
    transfer_metric = "transfer_rate"

    def claims_model(self, model: object) -> bool:
        return isinstance(model, Classifier)

    def claims_data(self, spec: DataSpec) -> bool:
        return False  # it takes whatever no other task claims

    def load_model(self, spec: ModelSpec) -> Classifier:
        return load_classifier(spec)

    def load_model_for(self, spec: ModelSpec, data: DataSpec | None) -> Classifier:
        return load_classifier(spec, data_classes=lambda: open_images(data, False).names if data else None)

    def open_data(self, spec: DataSpec, model: Classifier, *, training: bool = False) -> Examples:
        images = open_images(spec, training)
        if (
            images.names
            and not {*images.names} <= {*wordnet_ids(1000)}
            and not all(map(str.isdecimal, images.names))
        ):
            model.data_classes = model.data_classes or images.names
        return Examples(images, model, spec.label_order, training=training)

    def describe(self, model: Classifier, data: Examples) -> dict[str, str]:
        channels, height, width = data.shape
        facts = {"Input": f"{height} x {width}, {'grey' if channels == 1 else 'RGB'}"}
        if model.preprocessing and model.preprocessing.size != (height, width):
            facts["Input"] += ", which the model enlarges to {} x {}".format(*model.preprocessing.size)
        facts["Normalisation"] = "none added; the model is given [0, 1]"
        if getattr(model.network, "takes_bytes", False):
            facts["Normalisation"] = "none added; the model is given bytes"
        if model.mean is not None and model.std is not None:
            mean, std = (", ".join(f"{v:.3g}" for v in each.flatten()) for each in (model.mean, model.std))
            facts["Normalisation"] = f"mean {mean}; deviation {std}" + "; then BGR" * model.bgr
        column = f", labelled by '{data.images.column}'" if data.images.column else ""
        return facts | {"Classes": f"{data.outputs:,}{column}"}

    def label_and_answer(self, data: Examples, record: Record) -> tuple[str, str]:
        label, answer = (data.class_name(record[key]) for key in ("label", "clean_answer"))
        return label if data.labelled else "none", answer

    def defend(self, model: Classifier, defence: Defence) -> nn.Module:
        defended = copy.copy(model)
        defended.defence = defence
        return defended

    def require(self, attack: object, threat: Threat, model: Classifier, data: Examples) -> None:
        if threat.mask is not None and model.preprocessing and threat.mask.shape[2:] != data.shape[1:]:
            raise InputError(
                "the mask is {} x {}, and the model resizes and crops each photo to {} x {}; ".format(
                    *threat.mask.shape[2:], *data.shape[1:]
                )
                + "draw the mask at that size, so that it is clear which pixels it means"
            )
        if isinstance(attack, ClassifierCertifier):
            with seeded("admission"):
                sample = self.sample(model, data, device_of(model))
                (engine := Engine(model, "fp32", 1)).admit(sample)
                dice = Dice.of(0, range(len(sample.inputs)), sample.inputs.device)
                labels = torch.zeros_like(dice.seeds, device=dice.device)
                attack.require(
                    ClassificationProblem(engine, sample.inputs, threat.fitted(sample.inputs), dice, labels)
                )

    def unattacked(self, record: Record) -> Record:
        return {name: value for name, value in record.items() if name != "unknown"} | {
            "robust": record["clean"]
        }

    def shard_size(self, data: Examples, device: torch.device) -> int:
        kind = "cuda" if device.type == "cuda" else "cpu"
        return min(max(SHARD_VALUES[kind] // data.largest, 1), SHARD_LIMIT[kind])

    def sample(self, model: Classifier, data: Examples, device: torch.device) -> Sample:
        images, _ = data.load(range(min(len(data.ids), FLAT_EXAMPLES)))
        alike = torch.stack([image for image in images if image.shape == images[0].shape]).to(device)
        with seeded("first image"):
            return sample_of(alike, Engine(model).exact(alike[:1]))

    def problems(self, shard: Shard, attack: ClassifierAttack, threat: Threat) -> Iterator[Problem]:
        images, labels = shard.data.load(shard.positions)
        dice = Dice.of(shard.seed, range(len(images)), shard.device)
        for rows in map(torch.tensor, grouped(range(len(images)), lambda row: images[row].shape).values()):
            clean, own = (
                torch.stack([images[row] for row in rows]).to(shard.device),
                labels[rows].to(shard.device),
            )
            batch = ImageBatch(shard.engine, clean, own, dice.take(rows), shard.seed, not shard.data.labelled)
            problem = batch.problem(threat)
            yield problem.but(targets=attack.targets(problem, batch.classes))

    def given(self, inputs: Any, truth: Any) -> tuple[None, Tensor]:
        require_batch(inputs)
        return None, inputs

    attack_batch = staticmethod(attacked_images)

    def whole_input(self, model: Classifier, data: Examples) -> Tensor:
        return data.load([0])[0][0][None]

    def merged(self, outputs: list[Tensor]) -> Tensor:
        return mean_output(
            [logarithm(each) if are_probabilities(each[:1].detach()) else each for each in outputs]
        )

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        return metrics.summarise(records)

    def score(self, record: Record) -> float | None:
        return record.get("robust", record["clean"])

    def classes_of(self, record: Record) -> list[str]:
        return [metrics.class_of(record)]

    def by_class(self, records: Sequence[Record], *, attacked: bool) -> list[ClassResult]:
        return metrics.by_class(records, attacked)

    def caveats(self, records: Sequence[Record]) -> list[str]:
        return metrics.caveats(records)

    def figures(self, finished: Sequence[Finished]) -> list[Figure]:
        return figures(finished)


TASK = Classification()
