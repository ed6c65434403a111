"""The training loop."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from torch import nn

from feint.core.engine import Engine
from feint.core.engine.allocator import keeping_memory
from feint.core.engine.devices import out_of_memory
from feint.core.engine.precision import candidates
from feint.core.errors import Inconclusive, InputError
from feint.core.io.weights import TRAINED_WEIGHTS, read_weights
from feint.core.randomness import derive_seed, seeded
from feint.core.stats import Estimate
from feint.core.summary import ClassResult
from feint.core.task import Record, Shard
from feint.core.training import TrainingBatch, TrainingTask
from feint.training.checkpoints import read_state, write_state, write_tensors
from feint.training.distributed import DistributedContext
from feint.training.manifest import Epoch, Progress
from feint.training.schedule import AttackConfig, TrainingSchedule
from feint.training.state import TrainState, set_dropout, trainable_weights

CHECKPOINT_SECONDS = 120
OVERFITTED_GAP = 0.2  # held-out accuracy under the single step, less that under several
_WARM_UP_SEED = "rehearsal"  # seeds derive from this text, so stored runs need it to resume exactly


class Trainer:
    """Starts a run, or resumes it from the checkpoint in `folder`."""

    def __init__(
        self,
        training_task: TrainingTask,
        schedule: TrainingSchedule,
        distributed: DistributedContext,
        folder: Path,
    ) -> None:
        self.training_task, self.schedule = training_task, schedule
        self.distributed, self.folder = distributed, folder
        recipe = training_task.recipe
        if recipe.dropout is not None:
            set_dropout(training_task.trained_module, recipe.dropout)
        weights = trainable_weights(training_task.trained_module)
        for module in (training_task.model, training_task.trained_module):
            nn.Module.requires_grad_(module.eval(), False)  # a scripted module refuses its own

        state = distributed.run_on_main(lambda: read_state(folder))
        precision = state[1].precision if state else recipe.precision
        if precision == "auto" and distributed.device.type == "cuda":
            # CUDA graphs remove the overhead that counts against bfloat16. Agreement still counts.
            precision = candidates(distributed.device)[0]
        # The engine is tuned on the starting weights even when resuming, so that it decides as it did then.
        self.engine = Engine(training_task.model, precision)
        own = self._own(schedule.batches(0)[0])
        first, config = self._shard(own, _WARM_UP_SEED), schedule.mix[0]
        with seeded(recipe.seed, _WARM_UP_SEED):
            training_task.warm_up(TrainingBatch(first, config.attack, config.threat, clean=0))
        if not state:
            precision = distributed.run_on_main(lambda: self.engine.plan or precision.replace("auto", "fp32"))
        self.train_state = TrainState(training_task, weights, distributed, precision)
        self.progress = state[1] if state else Progress(precision=precision)
        if state:
            self.train_state.restore(state[0])
        elif training_task.makes_model:
            with suppress(InputError):  # the first update or epoch says what is wrong
                self.progress.start, self.progress.start_classes = self._validate(schedule.validation_attack)
        self.saved_at, self.saving_took = time.perf_counter(), 0.0

    @keeping_memory()
    def run_epoch(self, tick: Callable[[float], None]) -> None:
        """Finish, validate and save the current epoch. `tick` is called with each update's loss."""
        progress, schedule = self.progress, self.schedule
        began = time.perf_counter() - progress.seconds
        batches = schedule.batches(len(progress.epochs))[progress.updates % schedule.per_epoch :]
        for positions, following in zip_longest(batches, batches[1:]):
            if following is not None and self.distributed.device.type != "cpu":
                self.training_task.data.prefetch(self._own(following))
            loss = self._update(positions)
            progress.updates += 1
            progress.loss_sum += loss
            progress.seconds = time.perf_counter() - began
            if (
                progress.updates % schedule.per_epoch
                and time.perf_counter() - self.saved_at > CHECKPOINT_SECONDS
            ):
                self._save_state()
            tick(loss)
        self._finish_epoch()
        progress.epochs[-1].seconds = time.perf_counter() - began
        progress.loss_sum = progress.seconds = 0
        # A large model on little data would spend much of its time writing. After a return to the saved
        # weights the state must be written, since a later epoch may replace them.
        due = time.perf_counter() - self.saved_at > 10 * (self.saving_took - 0.2)
        if progress.updates < schedule.updates and (due or progress.overfitted == len(progress.epochs)):
            self._save_state()

    def _own(self, positions: np.ndarray) -> list[int]:
        return positions[self.distributed.rank :: self.distributed.size].tolist()

    def _update(self, positions: np.ndarray) -> float:
        update, distributed, schedule = self.progress.updates, self.distributed, self.schedule
        config = schedule.attack_at(update)
        attack = config.attack
        if self.progress.overfitted:
            attack = self.training_task.multi_step_attack(attack) or attack
        own = self._own(positions)
        clean = len(range(distributed.rank, schedule.clean_count(update, len(positions)), distributed.size))
        batch = TrainingBatch(
            self._shard(own, update), attack, config.threat, clean, update / schedule.updates
        )
        try:
            with seeded(schedule.recipe.seed, update, distributed.rank):
                if clean < len(own):
                    self.training_task.refresh(batch)
                examples = self.training_task.examples(batch)
                loss, norm = self.train_state.gradient(examples, len(own) * distributed.size / len(positions))
        except (RuntimeError, MemoryError) as error:
            if out_of_memory(error):
                raise InputError("a batch does not fit in memory; lower --batch-size") from error
            raise
        if not math.isfinite(loss):
            raise self._stopped(f"the loss is {loss}")
        if not math.isfinite(norm):
            raise self._stopped(f"the loss is {loss:.3g} but its gradient is {norm}")
        self.train_state.step(schedule.rate(update), update)
        return loss

    def _stopped(self, fault: str) -> InputError:
        progress, schedule = self.progress, self.schedule
        when = f"update {progress.updates + 1} of {schedule.updates}, in epoch {len(progress.epochs) + 1}"
        cause = "No weight had changed yet, so check the model and its input"
        if progress.updates:
            largest = max(float(weight.abs().max()) for weight in self.train_state.weights)
            cause = (
                f"The learning rate was {schedule.rate(progress.updates - 1):.3g} and the largest weight is "
                f"{largest:.3g}; try a lower --lr, or --precision fp32, with a new --out"
            )
        kept = f"{self.folder / TRAINED_WEIGHTS} still holds epoch {progress.best}"
        kept = kept if progress.best else "No epoch had finished"
        return InputError(f"training stopped at {when}: {fault}. {cause}. {kept}")

    def _finish_epoch(self) -> None:
        progress, schedule = self.progress, self.schedule
        self._check_weights()
        with self.train_state.averaged():
            self.engine.refresh()
            figures, classes = self._validate(schedule.validation_attack)
            overfitted = self._overfitted(figures)
            is_best = self._is_best(figures)
            if is_best:
                self.distributed.run_on_main(self._save_model)
        progress.epochs.append(
            Epoch(loss=progress.loss_sum / schedule.per_epoch, seconds=0, held_out=figures)
        )
        if is_best:
            progress.best, progress.best_classes = len(progress.epochs), classes
        if overfitted:
            progress.overfitted = len(progress.epochs)
            self.train_state.restart_from(self.distributed.run_on_main(lambda: read_weights(self.folder)))

    def _validate(self, config: AttackConfig) -> tuple[dict[str, Estimate], list[ClassResult]]:
        """The headline on the held-out examples with any clean counterpart, and both by class."""
        training_task, distributed = self.training_task, self.distributed
        held = self.schedule.split.validation
        largest = training_task.task.shard_size(training_task.data, distributed.device)
        size = min(largest, math.ceil(len(held) / distributed.size)) or 1
        records: list[Record] = []
        for start in range(distributed.rank * size, len(held), distributed.size * size):
            shard = self._shard(held[start : start + size], "validation")
            try:
                with seeded(shard.seed, start):
                    records += training_task.validate(shard, config.attack, config.threat)
            except (Inconclusive, InputError) as error:
                raise self._stopped(f"the held-out examples cannot be scored ({error})") from error
        records = distributed.gather(records)
        figures = training_task.summarise(records) if records else {}
        headline = next(iter(figures), None)
        wanted = (headline, *training_task.beside_headline(headline)) if headline else ()
        task, classes = training_task.task, []
        if figures and training_task.makes_model and task.class_kind(records) == "class":
            classes = task.by_class(records, attacked=config.attack.name != "none")
        return {name: figures[name] for name in wanted if name in figures}, classes

    def _is_best(self, figures: dict[str, Estimate]) -> bool:
        best = self.progress.epochs[self.progress.best - 1].held_out if self.progress.best else {}
        if not best:
            return True
        name, record = next(iter(best.items()))
        sign = self.training_task.metrics[name].sign
        return name in figures and sign * figures[name].value >= sign * record.value

    def _overfitted(self, figures: dict[str, Estimate]) -> bool:
        """Catastrophic overfitting: the model withstands the single step it trained on, but not several."""
        last = self.progress.updates - 1
        active = self.schedule.active(last)
        if self.progress.overfitted or not figures or self.schedule.budget_share(last) < 1:
            return False
        if not all(self.training_task.multi_step_attack(config.attack) for config in active):
            return False
        name, several = next(iter(figures.items()))
        single = self._validate(replace(self.schedule.validation_attack, attack=active[0].attack))[0][name]
        if single.low is None or several.high is None:  # too few examples to tell
            return False
        return single.value - several.value > OVERFITTED_GAP and single.low > several.high

    def _shard(self, positions: Sequence[int], purpose: object) -> Shard:
        model, data, device = self.training_task.model, self.training_task.data, self.distributed.device
        seed = derive_seed(self.schedule.recipe.seed, purpose)
        return Shard(model, self.engine, device, data, positions, seed, False, illustrate=False)

    def _check_weights(self) -> None:
        for name, values in self.training_task.trained_module.named_parameters():
            if not values.isfinite().all():
                raise self._stopped(f"the weight {name} is no longer finite")

    def _save_model(self) -> None:
        self.training_task.export(self.folder)
        write_tensors(self.folder / TRAINED_WEIGHTS, self.train_state.live)

    def _save_state(self) -> None:
        began = time.perf_counter()
        if self.distributed.is_main:
            self._check_weights()
            write_state(self.folder, self.train_state.state(), self.progress)
        self.saved_at = time.perf_counter()
        self.saving_took = self.saved_at - began
