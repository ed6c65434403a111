"""How a user describes a training run, and what a task supplies so that one trainer serves all."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from feint.core.attacks.base import Attack
from feint.core.parts import Choice, Number, Settings
from feint.core.stats import Estimate
from feint.core.summary import Metric
from feint.core.task import Record, Shard, Task
from feint.core.threats import Norm, Threat

_Count = Annotated[int, Field(gt=0)]
_Share = Annotated[Number, Field(ge=0, lt=1)]
_Amount = Annotated[Number, Field(ge=0)]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class Recipe(Settings):
    """The options of a training run. What is left unset is chosen to suit the task and the model."""

    attacks: Annotated[list[Choice], BeforeValidator(_as_list)] = []  # noqa: RUF012
    """The attacks to train against; they take turns. 'none' alone trains on clean inputs."""
    eps: Number | None = None
    """The budget to train for, such as 8/255."""
    norm: Norm | None = None
    """The budget's norm."""
    clean_share: _Share | None = None
    """The share of each batch left clean. Default: 0, or an equal share if 'none' is among the attacks."""
    staged: bool = False
    """Let the attacks join the mix one after another, in the order given."""
    ramp: _Share | None = None
    """The share of the run over which the budget rises from zero."""
    loss: Literal["madry", "trades", "ibp", "mtl-ibp"] = "madry"
    """madry: the loss on attacked inputs. trades: on clean ones, plus beta times the divergence. ibp: on
    interval bounds and clean inputs. mtl-ibp: on interval bounds and attacked inputs."""
    bound_weight: Annotated[Number, Field(ge=0, le=1)] | None = None
    """The share of the loss that is on interval bounds. Default: 0.5 for ibp, 0.1 for mtl-ibp."""
    noise: Annotated[Number, Field(gt=0)] | None = None
    """The deviation of Gaussian noise on a classifier's inputs: the sigma of smoothing."""
    beta: _Amount = 6.0
    """The weight of robustness in the TRADES loss."""
    epochs: _Count | None = None
    """Passes over the training examples."""
    batch_size: _Count | None = None
    """Examples per update, over all processes together."""
    optimizer: Literal["adamw", "sgd"] | None = None
    """How gradients become updates."""
    lr: Annotated[Number, Field(gt=0)] | None = None
    """The peak learning rate."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """cosine: a short warm-up, then down to zero."""
    momentum: _Share = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: _Amount | None = None
    """Decay of weight matrices and kernels; biases and norms have none."""
    clip: _Amount = 1.0
    """The largest gradient norm in an update; 0 for no limit."""
    dropout: _Share | None = None
    """The rate of the model's dropout layers. Default: as the model has them."""
    average: _Share = 0.0
    """Validate and save a moving average of the weights with this decay, such as 0.995."""
    augment: Literal["none", "crop", "crop-flip"] = "crop-flip"
    """Random shifts and mirroring of the inputs. Default for classifiers: those that preserve the labels."""
    holdout: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    """The share of the training examples, at most 1,000, kept back to choose the best epoch."""
    limit: _Count | None = None
    """Use a seeded random sample of this many examples."""
    seed: int = 0
    """Decides the split, the order, the augmentation and the attacks' random starts."""
    device: str | None = None
    """Such as cpu or cuda:1. Default: a GPU when there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """auto: bfloat16 arithmetic where it is faster and agrees with float32. Weights stay in float32."""


@dataclass
class TrainingBatch:
    """One update's examples."""

    shard: Shard
    """Its seed is new for every update, and its engine runs the current weights."""
    attack: Attack
    threat: Threat
    """The attack's budget, scaled down while it ramps up."""
    clean: int
    """How many of the first examples stay unattacked: all of them when the attack is ``none``."""
    done: float = 0
    """The share of the run's updates that came before."""


class TrainingTask(ABC):
    """A task's part in training: its examples, its loss and its validation.

    ``feint/<task>/training.py`` builds one in ``training_task(task, model, data, recipe)``, and may have
    ``load_for(spec, data)``, which loads a named model fitted to the data it will train on. `model` is the
    trainer's own float32 copy on the training device, and `data` the training split. The global random
    generators are seeded during construction and anew for each batch.
    """

    trained_module: nn.Module
    """What is updated; its state dict becomes ``model.safetensors``. The rest of the model stays frozen."""
    defaults: Mapping[str, Any]
    """Recipe options for those that the user left unset. It must give ``attacks``, ``epochs``,
    ``batch_size``, ``optimizer``, ``lr``, ``weight_decay`` and ``ramp``, and may give any other."""
    repeats: int = 1
    """How often an epoch visits each example, for examples such as videos that hold many samples."""
    losses: ClassVar[Sequence[str]] = ("madry",)
    takes_noise: ClassVar[bool] = False
    makes_model: ClassVar[bool] = True
    """False when an attack's generator is trained instead of the model, so the folder is not a MODEL."""

    scored_on_test: ClassVar[bool] = True
    """Whether `feint eval` leaves out its training examples, so that some must be kept back for it."""

    def __init__(self, task: Task, model: Any, data: Any, recipe: Recipe) -> None:
        self.task, self.model, self.data = task, model, data
        self.recipe = recipe  # the trainer fills in the defaults before the first batch
        self.metrics: Mapping[str, Metric] = task.metrics

    def attack(self, choice: Choice) -> Attack:
        """The attack that `choice` means in training. Raise `InputError` for one that is unsuitable."""
        return self.task.attacks.create(choice)

    def lr_multipliers(self) -> Mapping[nn.Parameter, float]:
        """Factors on the learning rate, for weights that should move faster or slower than the rest."""
        return {}

    def warm_up(self, batch: TrainingBatch) -> None:
        """Tune the engine, once, on the starting weights. The update then follows its precision."""
        self.examples(batch)

    def refresh(self, batch: TrainingBatch) -> None:
        """Bring what the attack runs up to date with the weights. Called before each attacked batch."""
        batch.shard.engine.refresh()

    @abstractmethod
    def examples(self, batch: TrainingBatch) -> Any:
        """Load, augment and attack. The model is frozen and in eval mode."""

    @abstractmethod
    def loss(self, examples: Any) -> Tensor:
        """The batch's mean loss. It runs in train mode, and under autocast if the engine chose bf16."""

    def validation_attack(self, attacks: Sequence[Attack]) -> Attack:
        """The attack, given those of the recipe, under which the held-out examples choose the best epoch."""
        return next((attack for attack in attacks if attack.name != "none"), attacks[0])

    def validate(self, shard: Shard, attack: Attack, threat: Threat) -> list[Record]:
        """Attack and score held-out examples. The model is frozen and in eval mode."""
        return self.task.evaluation(shard).attack(attack, threat, keep_inputs=False).records

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        """Figures named in `metrics`; the first one chooses the best epoch."""
        return self.task.summarise(records)

    def beside_headline(self, headline: str) -> Sequence[str | None]:
        """The figures that are shown with it."""
        return [self.metrics[headline].clean]

    def multi_step_attack(self, attack: Attack) -> Attack | None:
        """What replaces a single-step attack once the model has overfitted to it; None for other attacks."""
        return None

    def model_options(self) -> dict[str, Any]:
        """`ModelSpec` options, as JSON, that rebuild the model beyond those that the user gave."""
        return {}

    def export(self, folder: Path) -> None:  # noqa: B027
        """Write whatever else loading needs beside ``model.safetensors``. The module has those weights."""
