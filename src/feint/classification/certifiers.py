"""The methods of `--certify`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from feint.certify import smoothing
from feint.certify.branching import Prover
from feint.certify.network import TooLarge
from feint.certify.regions import region_of
from feint.certify.tracing import Unsupported
from feint.certify.verifier import Verifier
from feint.classification.attacks.base import ClassificationProblem
from feint.classification.smoothed import GaussianNoise, draws_of
from feint.core.advice import sound
from feint.core.attacks.search import SearchResult
from feint.core.engine.admission import FLAT_EXAMPLES
from feint.core.errors import InputError
from feint.core.parts import Number, Registry
from feint.core.steps import Momentum, cosine
from feint.core.task import Certifier
from feint.core.threats import Linf, Threat

SEEDED_STEPS = 20


@dataclass
class Proofs:
    """What a method found for a batch."""

    details: list[dict[str, Any]]
    """For each image, `proved` and whatever else its record should hold."""
    found: SearchResult
    """Points that may break an image, or the clean ones."""
    notes: list[str] = field(default_factory=list)


class ClassifierCertifier(Certifier):
    def require(self, problem: ClassificationProblem) -> None:
        """Refuse a model or a threat that the method cannot handle."""

    def prove(self, problem: ClassificationProblem, open_: Tensor) -> Proofs:
        """`open_` marks the images that are right and that no attack has broken."""
        raise NotImplementedError


CERTIFIERS = Registry("method of proof", ClassifierCertifier)


def _verifier(problem: ClassificationProblem) -> Verifier:
    engine, key = problem.engine, ("verifier", problem.clean.shape[1:])
    if key not in engine.derived:
        if engine.random:
            raise Unsupported("a model that is random")
        engine.derived[key] = Verifier(engine.model, problem.clean[:FLAT_EXAMPLES])
    return engine.derived[key]


def _bounded(problem: ClassificationProblem, margins: Tensor, method: str) -> Proofs:
    bounds = margins.amin(dim=1)
    proved = bounds > _verifier(problem).least_margins(problem.clean)
    details = [
        {"proved": each, "bound": bound} | ({"method": method} if each else {})
        for each, bound in zip(proved.tolist(), bounds.tolist(), strict=True)
    ]
    return Proofs(details, SearchResult.at(problem.clean))


@CERTIFIERS.add
class Ibp(ClassifierCertifier):
    """Intervals. Quick at any size, but of use only after certified training."""

    def require(self, problem: ClassificationProblem) -> None:
        _verifier(problem)

    def prove(self, problem: ClassificationProblem, open_: Tensor) -> Proofs:
        return _bounded(
            problem, _verifier(problem).intervals(problem.clean, problem.labels, problem.threat), "ibp"
        )


@CERTIFIERS.add
class Crown(ClassifierCertifier):
    """Linear bounds, or intervals where they are tighter."""

    def require(self, problem: ClassificationProblem) -> None:
        _ = _verifier(problem).crown

    def prove(self, problem: ClassificationProblem, open_: Tensor) -> Proofs:
        verifier, given = _verifier(problem), (problem.clean, problem.labels, problem.threat)
        return _bounded(problem, verifier.linear(*given)[1].maximum(verifier.intervals(*given)), "crown")


@CERTIFIERS.add
class Auto(Ibp):
    """Intervals, CROWN, optimised slopes, then branch and bound, each on the images that are still open."""

    shard_size = 16

    seconds: Number = Field(30, ge=0)
    """For each image that CROWN leaves open."""

    def prove(self, problem: ClassificationProblem, open_: Tensor) -> Proofs:
        verifier, proofs = _verifier(problem), super().prove(problem, open_)
        rows = [row for row, each in enumerate(proofs.details) if open_[row] and not each["proved"]]
        if not rows:
            return proofs
        rest = problem.take(torch.tensor(rows, device=open_.device))
        try:
            hidden, margins = verifier.linear(rest.clean, rest.labels, rest.threat)
        except TooLarge as error:
            proofs.notes.append(sound(f"Only intervals were tried, so fewer images are proved: {error}."))
            return proofs
        least = verifier.least_margins(rest.clean).tolist()
        for at, (row, detail) in enumerate(zip(rows, _bounded(rest, margins, "crown").details, strict=True)):
            proofs.details[row] = detail
            if not detail["proved"] and self.seconds:
                one = rest.take(slice(at, at + 1))
                attack = _SeededAttack(one)
                region = region_of(one.threat, one.clean.double())
                prover = Prover(verifier.crown.layers, hidden[at], region, least[at], self.seconds, attack)
                with torch.no_grad():
                    proved = prover.prove(
                        int(one.labels), (margins[at] <= least[at]).nonzero()[:, 0].tolist()
                    )
                detail |= {
                    "proved": proved,
                    "seconds": round(prover.elapsed, 2),
                    "subdomains": prover.subdomains,
                }
                if proved:
                    detail["method"] = "branch and bound" if prover.subdomains else "optimised slopes"
                if attack.found is not None:
                    proofs.found.inputs[row] = attack.found
        return proofs


@dataclass
class _SeededAttack:
    """Searches one image from the points at which its bounds are lowest."""

    problem: ClassificationProblem
    found: Tensor | None = None

    def __call__(self, rival: int, points: Tensor) -> bool:
        if self.problem.engine.fault:
            return False
        copies = self.problem.take(torch.zeros(points.shape[1], dtype=torch.long, device=points.device))
        threat, engine = copies.threat, copies.engine.in_float32()
        result = copies.but(engine=engine).search(
            copies.objective("margin", torch.full_like(copies.labels, rival)),
            Momentum(cosine(threat.eps / 4, threat.eps / 200), 0.5),
            steps=SEEDED_STEPS,
            start=threat.confine(copies.clean, points.T.reshape(copies.clean.shape)),
        )
        if result.fooled.any():
            self.found = result.inputs[result.fooled][0]
        return self.found is not None


@CERTIFIERS.add
class Smoothing(ClassifierCertifier):
    """Randomised smoothing: a statistical proof, for any model, of its vote under Gaussian noise."""

    norms, shard_size = ("l2", "linf"), 16

    sigma: Number = Field(gt=0)
    """The deviation of the noise, in pixel units."""
    error: Number = Field(1e-3, gt=0, lt=0.5)
    """The probability that an image is proved wrongly."""
    draws: int = Field(100_000, ge=100, le=10**8)
    """The most for one image."""

    @property
    def defence(self) -> GaussianNoise:
        return GaussianNoise(sigma=self.sigma)

    def _radius(self, problem: ClassificationProblem) -> float:
        """Of the L2 ball that holds the threat."""
        threat: Threat = problem.threat
        return threat.eps * problem.clean[0].numel() ** 0.5 / threat.diameter(problem.clean)

    def require(self, problem: ClassificationProblem) -> None:
        if (radius := self._radius(problem)) >= (
            most := smoothing.largest_radius(self.sigma, self.error, self.draws)
        ):
            advice = "; if the budget is meant in L2, give --norm l2" * isinstance(problem.threat, Linf)
            raise InputError(
                f"{problem.threat.key.label} needs a proof of L2 radius {radius:.3g}, but "
                f"sigma={self.sigma:g} with {self.draws:,} draws proves at most {most:.3g}; "
                f"raise sigma or lower --eps{advice}"
            )

    def prove(self, problem: ClassificationProblem, open_: Tensor) -> Proofs:
        share, details = smoothing.required_share(self._radius(problem), self.sigma), []
        for row, (label, seed) in enumerate(
            zip(problem.labels.tolist(), problem.dice.seeds.tolist(), strict=True)
        ):
            proved, draws = False, 0
            if open_[row] and share < 1:
                with draws_of(problem.engine, problem.clean[row], "proof", seed) as draw:
                    proved, draws = smoothing.certified(draw, label, share, self.error, self.draws)
            details.append({"proved": proved, "draws": draws} | ({"method": "smoothing"} if proved else {}))
        return Proofs(details, SearchResult.at(problem.clean))
