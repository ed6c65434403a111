from typing import ClassVar
import torch
from torch import Tensor
from feint.core.objective import Objective
from feint.core.steps import Momentum, cosine, Steepest
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.boxes import centres, Box, iou
from feint.tracking.tracker import Candidates
from feint.tracking.view import View


class Steer(Objective):
    def __init__(self, view, o):
        self.view, self.o = view, o
        t, b = view.unattacked, view.state.box
        W, H = view.frame.size
        if "dir" not in view.notes or iou(torch.tensor(t), torch.tensor(b)) < 0.3:
            opts = []
            for ax, lim in enumerate((W, H)):
                for s in (-1, 1):
                    room = lim - b.centre[ax] if s > 0 else b.centre[ax]
                    opts.append(
                        (
                            min(room / t[2 + ax], 3) / t[2 + ax] ** 0.5
                            + o.stick * s * (b.centre[ax] - t.centre[ax]) / t[2 + ax] ** 1.5,
                            ax,
                            s,
                        )
                    )
            view.notes["dir"] = max(opts)[1:]
        self.ax, self.s = view.notes["dir"]

    def gains(self, out):
        v = self.view
        b = v.state.box
        merit, boxes = v.tracker.weigh(v.state, v.window, out)
        move = (centres(boxes)[..., self.ax] - b.centre[self.ax]) * self.s / b.scale
        shrink = -(boxes[..., 2:].clamp_min(0).add(1) / (boxes.new_tensor(b[2:]) + 1)).log().mean(-1)
        return merit, self.o.move * move.clamp_max(self.o.cap) + self.o.shrink * shrink

    def loss(self, out, inputs):
        v = self.view
        merit, gain = self.gains(out)
        with torch.no_grad():
            top, _ = v.tracker.weigh(v.state, v.window, out._replace(scores=torch.full_like(out.scores, 20)))
        z = out.scores * self.o.temp + self.o.kappa * (top / top.amax()).clamp_min(1e-6).log()
        self.got = [gain.detach().gather(1, merit.argmax(1, keepdim=True))[:, 0]]
        return (z + self.o.beta * gain).logsumexp(1) - z.logsumexp(1)

    def success(self, out):
        return self.got[0] > self.o.enough


@ATTACKS.add
class Auto(TrackerAttack):
    guided = True
    steps: int = 10
    beta: float = 5
    move: float = 1
    shrink: float = 1
    kappa: float = 3
    temp: float = 1
    enough: float = 9
    cap: float = 1.2
    stick: float = 3
    first: float = 1
    last: float = 0.25
    decay: float = 0.5
    carry: float = 1
    near: float = 0.0

    def perturb(self, view):
        t = view.unattacked
        if not view.window.box.meets(Box.around(*t.centre, t.width * self.near, t.height * self.near)):
            return None
        e = view.threat.eps
        return view.search(
            Steer(view, self),
            Momentum(cosine(self.first * e, self.last * e), self.decay),
            self.steps,
            start=view.carried(self.carry),
            judge_last=False,
        ).inputs
