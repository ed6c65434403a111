"""The training loop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from feint.core.dice import derive_seed, seeded
from feint.core.engine import Engine
from feint.core.errors import Inconclusive, InputError
from feint.core.lesson import Batch, Lesson
from feint.core.precision import candidates
from feint.core.stats import Estimate
from feint.core.task import Cohort, Record
from feint.core.tuning import out_of_memory
from feint.core.weights import TRAINED_WEIGHTS, read_weights
from feint.training.checkpoints import read_state, write_state, write_tensors
from feint.training.course import Course, Opponent
from feint.training.manifest import Epoch, Progress
from feint.training.pupil import Pupil, set_dropout, trainable
from feint.training.team import Team

CHECKPOINT_SECONDS = 120
OVERFITTED_GAP = 0.2  # held-out accuracy under the single step, less that under several


class Trainer:
    """Begins, or takes up the state in `folder`."""

    def __init__(self, lesson: Lesson, course: Course, team: Team, folder: Path) -> None:
        self.lesson, self.course, self.team, self.folder = lesson, course, team, folder
        recipe = lesson.recipe
        if recipe.dropout is not None:
            set_dropout(lesson.learner, recipe.dropout)
        weights = trainable(lesson.learner)
        for module in (lesson.model, lesson.learner):
            module.eval().requires_grad_(False)

        state = team.from_leader(lambda: read_state(folder))
        precision = state[1].precision if state else recipe.precision
        if precision == "auto" and team.device.type == "cuda":
            # A timed trial there measures Python's launches, which replay removes. Agreement still counts.
            precision = candidates(team.device)[0]
        # The engine is tuned on the starting weights even when resuming, so that it decides as it did then.
        self.engine = Engine(lesson.task.network(lesson.model), precision)
        first = self._cohort(course.batches(0)[0][team.rank :: team.size].tolist(), "rehearsal")
        with seeded(recipe.seed, "rehearsal"):
            lesson.rehearse(Batch(first, course.mix[0].attack, course.mix[0].threat, clean=0))
        if not state:
            precision = team.from_leader(lambda: self.engine.plan or precision.replace("auto", "fp32"))
        self.pupil = Pupil(lesson, weights, team, precision)
        self.progress = state[1] if state else Progress(precision=precision)
        if state:
            self.pupil.restore(state[0])
        self.saved_at, self.saving_took = time.perf_counter(), 0.0

    def run_epoch(self, tick: Callable[[float], None]) -> None:
        """Finish the current epoch, judge it and save it. `tick` hears each update's loss."""
        progress, course = self.progress, self.course
        began = time.perf_counter() - progress.seconds
        for positions in course.batches(len(progress.epochs))[progress.updates % course.per_epoch :]:
            loss = self._update(positions)
            progress.updates += 1
            progress.loss_sum += loss
            progress.seconds = time.perf_counter() - began
            if (
                progress.updates % course.per_epoch
                and time.perf_counter() - self.saved_at > CHECKPOINT_SECONDS
            ):
                self._save_state()
            tick(loss)
        self._judge_epoch()
        progress.epochs[-1].seconds = time.perf_counter() - began
        progress.loss_sum = progress.seconds = 0
        # A large model on little data would spend much of its time writing. After a return to the saved
        # weights the state must be written, since a later epoch may replace them.
        due = time.perf_counter() - self.saved_at > 10 * (self.saving_took - 0.2)
        if progress.updates < course.updates and (due or progress.overfitted == len(progress.epochs)):
            self._save_state()

    def _update(self, positions: np.ndarray) -> float:
        update, team, course = self.progress.updates, self.team, self.course
        opponent = course.opponent(update)
        attack = (self.progress.overfitted and self.lesson.sturdier(opponent.attack)) or opponent.attack
        own = positions[team.rank :: team.size].tolist()
        clean = len(range(team.rank, course.clean_count(update, len(positions)), team.size))
        batch = Batch(self._cohort(own, update), attack, opponent.threat, clean)
        try:
            with seeded(course.recipe.seed, update, team.rank):
                if clean < len(own):
                    self.lesson.refresh(batch)
                examples = self.lesson.examples(batch)
                loss, norm = self.pupil.gradient(examples, len(own) * team.size / len(positions))
        except (RuntimeError, MemoryError) as error:
            if out_of_memory(error):
                raise InputError("a batch does not fit in memory; lower --batch-size") from error
            raise
        if not math.isfinite(loss):
            raise self._stopped(f"the loss is {loss}")
        if not math.isfinite(norm):
            raise self._stopped(f"the loss is {loss:.3g} but its gradient is {norm}")
        self.pupil.step(course.rate(update), update)
        return loss

    def _stopped(self, fault: str) -> InputError:
        progress, course = self.progress, self.course
        when = f"update {progress.updates + 1} of {course.updates}, in epoch {len(progress.epochs) + 1}"
        cause = "No weight had changed yet, so check the model and its input"
        if progress.updates:
            largest = max(float(weight.abs().max()) for weight in self.pupil.weights)
            cause = (
                f"The learning rate was {course.rate(progress.updates - 1):.3g} and the largest weight is "
                f"{largest:.3g}; try a lower --lr, or --precision fp32, with a new --out"
            )
        kept = f"{self.folder / TRAINED_WEIGHTS} still holds epoch {progress.best}"
        kept = kept if progress.best else "No epoch had finished"
        return InputError(f"training stopped at {when}: {fault}. {cause}. {kept}")

    def _judge_epoch(self) -> None:
        progress, course = self.progress, self.course
        self._check_weights()
        with self.pupil.averaged():
            self.engine.refresh()
            figures = self._examine(course.examiner)
            overfitted = self._overfitted(figures)
            is_best = self._is_best(figures)
            if is_best:
                self.team.from_leader(self._save_model)
        progress.epochs.append(Epoch(loss=progress.loss_sum / course.per_epoch, seconds=0, held_out=figures))
        if is_best:
            progress.best = len(progress.epochs)
        if overfitted:
            progress.overfitted = len(progress.epochs)
            self.pupil.restart_from(self.team.from_leader(lambda: read_weights(self.folder)))

    def _examine(self, opponent: Opponent) -> dict[str, Estimate]:
        """The headline on the held-out examples and, where it has one, its clean counterpart."""
        lesson, held, team = self.lesson, self.course.split.validation, self.team
        size = min(lesson.task.cohort_size(lesson.data, team.device), math.ceil(len(held) / team.size)) or 1
        records: list[Record] = []
        for start in range(team.rank * size, len(held), team.size * size):
            cohort = self._cohort(held[start : start + size], "validation")
            try:
                with seeded(cohort.seed, start):
                    records += lesson.examine(cohort, opponent.attack, opponent.threat)
            except (Inconclusive, InputError) as error:
                raise self._stopped(f"the held-out examples cannot be judged ({error})") from error
        records = team.gather(records)
        figures = lesson.summarise(records) if records else {}
        headline = next(iter(figures), None)
        wanted = (headline, lesson.metrics[headline].clean) if headline else ()
        return {name: figures[name] for name in wanted if name in figures}

    def _is_best(self, figures: dict[str, Estimate]) -> bool:
        best = self.progress.epochs[self.progress.best - 1].held_out if self.progress.best else {}
        if not best:
            return True
        name, record = next(iter(best.items()))
        sign = 1 if self.lesson.metrics[name].better == "higher" else -1
        return name in figures and sign * figures[name].value >= sign * record.value

    def _overfitted(self, figures: dict[str, Estimate]) -> bool:
        """Catastrophic overfitting: the model withstands the single step it trained on, but not several."""
        last = self.progress.updates - 1
        active = self.course.active(last)
        if self.progress.overfitted or not figures or self.course.budget_share(last) < 1:
            return False
        if not all(self.lesson.sturdier(opponent.attack) for opponent in active):
            return False
        name, several = next(iter(figures.items()))
        single = self._examine(replace(self.course.examiner, attack=active[0].attack))[name]
        return single.value - several.value > OVERFITTED_GAP and single.low > several.high

    def _cohort(self, positions: Sequence[int], purpose: object) -> Cohort:
        lesson, seed = self.lesson, derive_seed(self.course.recipe.seed, purpose)
        return Cohort(
            lesson.model, self.engine, self.team.device, lesson.data, positions, seed, False, illustrate=False
        )

    def _check_weights(self) -> None:
        for name, values in self.lesson.learner.named_parameters():
            if not values.isfinite().all():
                raise self._stopped(f"the weight {name} is no longer finite")

    def _save_model(self) -> None:
        self.lesson.export(self.folder)
        write_tensors(self.folder / TRAINED_WEIGHTS, self.pupil.live)

    def _save_state(self) -> None:
        began = time.perf_counter()
        if self.team.leads:
            self._check_weights()
            write_state(self.folder, self.pupil.state(), self.progress)
        self.saved_at = time.perf_counter()
        self.saving_took = self.saved_at - began
