"""Training a classifier."""

from feint.classification.data.examples import Examples
from feint.classification.models.classifier import Classifier
from feint.classification.models.heads import load_for
from feint.classification.training.adversarial import ClassifierTraining
from feint.classification.training.certified import CertifiedTraining
from feint.core.task import Task
from feint.core.training import Recipe

__all__ = ["load_for", "training_task"]


def training_task(task: Task, model: Classifier, data: Examples, recipe: Recipe) -> ClassifierTraining:
    kind = CertifiedTraining if recipe.loss in CertifiedTraining.losses else ClassifierTraining
    return kind(task, model, data, recipe)
