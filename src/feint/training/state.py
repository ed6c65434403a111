"""The weights under training, with their optimiser and their moving average."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from feint.core.engine.precision import PLANS
from feint.core.engine.rewrites import FasterOperators
from feint.core.errors import InputError
from feint.core.training import TrainingTask
from feint.training.distributed import DistributedContext


class _Loss(nn.Module):
    """DDP shares the gradients of whatever a module's forward pass returns."""

    def __init__(self, training_task: TrainingTask) -> None:
        super().__init__()
        self.training_task, self.trained_module = training_task, training_task.trained_module

    def forward(self, examples: object) -> Tensor:
        return self.training_task.loss(examples)


def trainable_weights(module: nn.Module) -> list[nn.Parameter]:
    """Layers that the user froze stay frozen; a model frozen as a whole was only made for inference."""
    weights = [weight for weight in module.parameters() if weight.is_floating_point()]
    if not weights:
        raise InputError("this model has no parameters to train")
    return [weight for weight in weights if weight.requires_grad] or weights


def set_dropout(module: nn.Module, rate: float) -> None:
    layers: list[tuple[nn.Module, str]] = []
    layers += [(m, "p") for m in module.modules() if isinstance(m, nn.modules.dropout._DropoutNd)]
    layers += [(m, "drop_rate") for m in module.modules() if hasattr(m, "drop_rate")]  # timm's CNNs
    if rate and not layers:
        raise InputError("this model has no dropout layers; add some, or leave out --dropout")
    for layer, name in layers:
        setattr(layer, name, rate)


class TrainState:
    """Outside `gradient`, the trained module is frozen and in eval mode, as attacks need it."""

    def __init__(
        self,
        training_task: TrainingTask,
        weights: list[nn.Parameter],
        distributed: DistributedContext,
        precision: str,
    ) -> None:
        self.trained_module, self.recipe, self.weights = (
            training_task.trained_module,
            training_task.recipe,
            weights,
        )
        self.distributed, self.precision = distributed, precision
        if precision != "fp32":  # the engine has shown that the model works in this memory layout
            for layer in self.trained_module.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        with self._train_mode():
            self.loss = distributed.sharing_gradients(_Loss(training_task))
        self.optimizer = self._optimizer(training_task.lr_multipliers())
        self.live: dict[str, Tensor] = self.trained_module.state_dict()
        averaged = {k: v for k, v in self.live.items() if self.recipe.average and v.is_floating_point()}
        self.average = {name: values.clone() for name, values in averaged.items()}

    def _optimizer(self, lr_multipliers: Mapping[nn.Parameter, float]) -> torch.optim.Optimizer:
        recipe = self.recipe
        kinds: dict[tuple[bool, float], list[nn.Parameter]] = {}
        for weight in self.weights:
            kinds.setdefault((weight.ndim > 1, lr_multipliers.get(weight, 1)), []).append(weight)
        groups = [
            {
                "params": members,
                "weight_decay": recipe.weight_decay if decays else 0,
                "lr_multiplier": factor,
            }
            for (decays, factor), members in kinds.items()
        ]
        fused = self.distributed.device.type in ("cpu", "cuda")
        if recipe.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=recipe.momentum)
        return torch.optim.AdamW(groups, betas=(recipe.momentum, 0.999), fused=fused)

    @contextmanager
    def _train_mode(self) -> Iterator[None]:
        self.trained_module.train()
        for weight in self.weights:
            weight.requires_grad_()
        try:
            with torch.enable_grad():
                yield
        finally:
            nn.Module.requires_grad_(self.trained_module.eval(), False)

    def gradient(self, examples: object, share: float) -> tuple[float, float]:
        """The loss and gradient norm over all processes. `share` weighs this process's examples."""
        device = self.distributed.device.type
        with self._train_mode():
            with ExitStack() as modes:
                modes.enter_context(
                    torch.autocast(device, torch.bfloat16, PLANS[self.precision] == torch.bfloat16)
                )
                if self.precision != "fp32" and device == "cpu":
                    modes.enter_context(FasterOperators(int8=False))
                loss = self.loss(examples) * share
            loss.backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in self.weights if weight.grad is not None])
        if self.recipe.clip:
            nn.utils.clip_grads_with_norm_(self.weights, self.recipe.clip, norm)
        return float(self.distributed.mean(loss.detach())), float(norm)

    def step(self, rate: float, update: int) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_multiplier"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.distributed.share_buffers(self.trained_module)
        decay = min(
            self.recipe.average, update / (update + 10)
        )  # less at first, so the starting weights fade
        for name, mean in self.average.items():
            mean.lerp_(self.live[name], 1 - decay)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap in the moving average, which is what is validated and saved."""
        own = {name: self.live[name].clone() for name in self.average}
        _copy(self.average, self.live)
        try:
            yield
        finally:
            _copy(own, self.live)

    def restart_from(self, weights: Mapping[str, Tensor]) -> None:
        _copy(weights, self.live)
        _copy({name: weights[name] for name in self.average}, self.average)
        self.optimizer.state.clear()

    def state(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": values for name, values in self.live.items()}
        tensors |= {f"average/{name}": values for name, values in self.average.items()}
        for index, weight in enumerate(self.weights):
            moments = self.optimizer.state.get(weight, {})
            tensors |= {f"optimizer/{index}/{name}": values for name, values in moments.items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for key, values in tensors.items():
            part, name = key.split("/", 1)
            if part != "optimizer":
                (self.live if part == "weights" else self.average)[name].copy_(values)
                continue
            index, name = name.split("/")
            weight = self.weights[int(index)]
            # Fused optimisers need their moments laid out in memory as the weight is.
            moment = (
                torch.empty_like(weight).copy_(values) if values.ndim else values.to(weight.device, copy=True)
            )
            self.optimizer.state[weight][name] = moment


def _copy(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    for name, values in source.items():
        target[name].copy_(values)
