"""Step rules for the threats whose budget goes to few pixels."""

import torch
from torch import Tensor

from feint.core.batches import max_abs, overwrite, scaled_by, spread
from feint.core.steps import Adaptive, Point, StepRule, cosine
from feint.core.threats import Threat
from feint.core.threats.base import changed_pixels
from feint.core.threats.l0 import highest
from feint.core.threats.l1 import L1
from feint.core.threats.patch import PlacedPatch

SIGMA = 1e-3
PATCH_STEP = 0.15  # the steps that suit a budget of a few grey levels would throw a patch from black to white


def suited(rule: StepRule, threat: Threat) -> StepRule:
    """`rule` under Linf, L2 and mean L1; under the other threats, the rule that suits them."""
    if isinstance(threat, PlacedPatch):
        return Adaptive(cosine(2 * PATCH_STEP, PATCH_STEP / 5))
    return {"l1": TopValues, "l0": TopPixels}.get(threat.norm, lambda: rule)()


def movable(at: Point) -> Tensor:
    """The gradient, less the values that it pushes against the ends of [0, 1]."""
    return at.threat.masked(at.gradient * ((at.inputs + 1e-6 * at.gradient.sign() - 0.5).abs() < 0.5))


class SparseAutoStep(StepRule):
    """APGD's rule for L1 (Croce and Hein 2021, arXiv:2103.01208).

    Sign steps on the values with the largest gradient. Their number follows the best point's sparsity.
    """

    def move(self, at: Point) -> Tensor:
        eps, inputs, gradient = at.threat.eps, at.inputs, at.threat.masked(at.gradient)
        if at.step == 0:
            self.best_inputs, self.best_gradient, self.best_loss = inputs.clone(), gradient.clone(), at.loss
            self.size = torch.full_like(at.loss, eps)
            self.changed = torch.full_like(at.loss, inputs[0].numel())
            self.count = 0.2 * self.changed
        better = at.loss > self.best_loss
        overwrite(self.best_inputs, better, inputs)
        overwrite(self.best_gradient, better, gradient)
        self.best_loss = self.best_loss.maximum(at.loss)
        if at.step and at.step % max(int(0.04 * at.steps), 1) == 0:
            changed = (self.best_inputs != at.clean).flatten(1).sum(dim=1).float()
            sparser = changed < 0.95 * self.changed
            self.size = torch.where(sparser, eps, (self.size / 1.5).clamp_min(eps / 10))
            self.changed, self.count = changed, changed / 1.5
            inputs = self.best_inputs.where(spread(sparser, inputs), inputs)
            gradient = self.best_gradient.where(spread(sparser, inputs), gradient)
        count = self.count.long().clamp_min(1)
        least = gradient.flatten(1).abs().topk(int(count.max())).values.gather(1, count[:, None] - 1)
        signs = gradient.sign() * (gradient.abs() >= spread(least, gradient))
        return at.confine(inputs + scaled_by(signs, at.threat.size(signs) / self.size))


class SparseRule(StepRule):
    """Spends the threat's budget, or each example's own `radius`."""

    radius: Tensor | None = None


class TopValues(SparseRule):
    """Under L1, the projection of a decaying sum of gradients (dual averaging).

    A value that the projection zeroes keeps what it has gathered, so it can enter later. That settles in a
    quarter of the steps that APGD's rule needs.
    """

    def move(self, at: Point) -> Tensor:
        assert isinstance(at.threat, L1)
        if at.step == 0:
            self.total = at.inputs - at.clean
        radius = torch.full_like(at.loss, at.threat.eps) if self.radius is None else self.radius
        size, push = cosine(1, 0.1)(at.done), scaled_by(at.threat.masked(at.gradient), max_abs(movable(at)))
        self.total = self.total.mul(1 - 0.15 * size).addcmul_(push, spread(radius.clamp_max(2) * size, push))
        return at.threat.nearest(at.clean, self.total, radius).add_(at.clean).clamp_(0, 1)


class TopPixels(SparseRule):
    """Under L0, every pixel has a colour that it would take and a score. Those that score highest change.

    Both follow the gradient, even where a pixel is unchanged (after Zhong et al. 2024, arXiv:2405.05075).
    """

    def move(self, at: Point) -> Tensor:
        gradient = at.threat.masked(at.gradient)
        gradient, size = scaled_by(gradient, max_abs(gradient)), cosine(1, 0.1)(at.done)
        if at.step == 0:
            self.colours, self.mean = at.inputs, gradient
            self.scores = changed_pixels(at.inputs - at.clean) * 0.5
        self.mean = self.mean.lerp(gradient, 0.5)
        self.colours = self.colours.add(self.mean.sign(), alpha=size).clamp_(0, 1)
        change = (self.colours - at.clean).clamp_(-at.threat.reach, at.threat.reach)
        self.scores = self.scores.lerp((gradient * change).sum(dim=-3, keepdim=True), 0.5 * size)
        count = int(at.threat.eps) if self.radius is None else self.radius
        return at.clean.addcmul(change, highest(self.scores, count)).clamp_(0, 1)


class SigmaZero(StepRule):
    """Adam on the margin and a smooth count of pixels (Cinà et al. 2025, arXiv:2402.01879).

    Changes under a threshold are dropped. It rises while the point fools the model, and falls otherwise.
    """

    def move(self, at: Point) -> Tensor:
        change, rate = at.inputs - at.clean, cosine(1, 0.1)(at.done)
        if at.step == 0:
            self.mean, self.square = torch.zeros_like(change), torch.zeros_like(change)
            self.threshold = torch.full_like(at.loss, 0.3)
        # The slope of mean(d^2 / (d^2 + sigma)), where d^2 is a pixel's squared change.
        squares = change.square().sum(dim=-3, keepdim=True)
        count = change * (2 * SIGMA / squares[0].numel()) / (squares + SIGMA).square()
        gradient = at.threat.masked(at.gradient * spread(~at.fooled, change) - count)
        gradient = scaled_by(gradient, max_abs(gradient))
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square_(), 0.001)
        root = (self.square / (1 - 0.999 ** (at.step + 1))).sqrt_().add_(1e-8)
        inputs = at.inputs.addcdiv(self.mean, root, value=rate / (1 - 0.9 ** (at.step + 1))).clamp_(0, 1)
        pace = rate * max(10 / at.steps, 0.01)  # the paper's 0.01 is for 1,000 steps
        self.threshold = (self.threshold + torch.where(at.fooled, pace, -pace)).clamp_(0, 1)
        large = (inputs - at.clean).abs().amax(dim=-3, keepdim=True) >= spread(self.threshold, change)
        return inputs.where(large, at.clean)
