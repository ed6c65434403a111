"""`auto` on a model that can only be asked: a budget of queries for each example."""

from pydantic import Field

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.attacks.search import SearchResult
from feint.core.attacks.square import Square
from feint.core.engine import FRESH_PASSES, RANDOM_DRAWS
from feint.core.errors import InputError
from feint.core.summary import Access
from feint.core.threats import Threat
from feint.core.threats.patch import Patch

CHECKS = 20  # the passes by which a run checks its model, which may all fall on one example


class Queried(Attack):
    queries: int | None = Field(None, ge=10)
    """Use only the model's answers, and at most this many for each example."""

    @property
    def access(self) -> Access:  # type: ignore[override]
        return "scores" if self.queries else "gradients"

    def restricted(self, threat: Threat) -> Threat:
        if self.queries and isinstance(threat, Patch):
            raise InputError("placing a patch needs gradients; leave out `queries`, or use --norm l0")
        return super().restricted(threat)

    def allowance(self, problem: Problem) -> int:
        """The points that a search may try. The checks, the clean pass and the verdict are queries too."""
        assert self.queries is not None
        passes, draws = (FRESH_PASSES, RANDOM_DRAWS) if problem.engine.random else (1, 1)
        if (points := (self.queries - CHECKS - 2 * passes) // draws) < 2:
            least = CHECKS + 2 * (passes + draws)
            raise InputError(f"queries={self.queries} would all go to checks; give at least {least}")
        return points

    def by_scores(self, problem: Problem) -> SearchResult:
        return Square(queries=self.allowance(problem)).run(problem.but(engine=problem.engine.in_float32()))
