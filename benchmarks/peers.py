"""The same job in each toolkit. All run a frozen float32 model on whole batches, at matching settings."""

from collections.abc import Callable

import torch
import torchattacks
from pyautoattack import AutoAttack
from torch import Tensor, nn

Run = Callable[[Tensor, Tensor], Tensor]


def _foolbox(model: nn.Module, name: str, eps: float | None, **options: object) -> Run:
    def run(images: Tensor, labels: Tensor) -> Tensor:
        import foolbox

        attack = getattr(foolbox.attacks, name)(**options)
        wrapped = foolbox.PyTorchModel(model, (0, 1), device=images.device)
        if isinstance(attack, foolbox.attacks.base.MinimizationAttack):
            return attack.run(wrapped, images, labels)
        return attack.run(wrapped, images, labels, epsilon=eps)

    return run


def _art_pgd(model: nn.Module, **options: object) -> Run:
    def run(images: Tensor, labels: Tensor) -> Tensor:
        from art.attacks.evasion import ProjectedGradientDescent
        from art.estimators.classification import PyTorchClassifier

        classes = model(images[:1]).shape[1]
        wrapped = PyTorchClassifier(
            model, nn.CrossEntropyLoss(), images.shape[1:], classes, clip_values=(0, 1)
        )
        attack = ProjectedGradientDescent(
            wrapped, batch_size=len(images), num_random_init=1, verbose=False, **options
        )
        return torch.from_numpy(attack.generate(images.cpu().numpy(), labels.cpu().numpy())).to(images)

    return run


def autoattack(model: nn.Module, eps: float, norm: str = "linf") -> Run:
    def run(images: Tensor, labels: Tensor) -> Tensor:
        attack = AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device=images.device)
        classes = model(images[:1]).shape[1]
        attack.fab.n_target_classes = attack.apgd_targeted.n_target_classes = min(9, classes - 1)
        if classes < 4:  # its targeted loss needs four
            attack.attacks_to_run.remove("apgd-t")
        return attack.run_standard_evaluation(images, labels, batch_size=len(images))[0]

    return run


def peers(attack: str, model: nn.Module, eps: float, steps: int = 10) -> dict[str, Run]:
    step = eps / 4
    match attack:
        case "fgsm":
            return {
                "torchattacks": torchattacks.FGSM(model, eps),
                "foolbox": _foolbox(model, "FGSM", eps),
            }
        case "ifgsm":
            return {"torchattacks": torchattacks.BIM(model, eps, step, steps)}
        case "mim":
            return {"torchattacks": torchattacks.MIFGSM(model, eps, step, steps)}
        case "pgd":
            return {
                "torchattacks": torchattacks.PGD(model, eps, step, steps),
                "foolbox": _foolbox(model, "LinfPGD", eps, abs_stepsize=step, steps=steps),
                "ART": _art_pgd(model, eps=eps, eps_step=step, max_iter=steps),
            }
        case "apgd":
            return {"torchattacks": torchattacks.APGD(model, eps=eps, steps=steps)}
        case "fab":
            return {"torchattacks": torchattacks.FAB(model, eps=eps, steps=steps, multi_targeted=True)}
        case "square":
            return {"torchattacks": torchattacks.Square(model, eps=eps, n_queries=steps)}
        case "cw":
            search = _foolbox(
                model, "L2CarliniWagnerAttack", None, binary_search_steps=1, steps=50, initial_const=1
            )
            return {"torchattacks": torchattacks.CW(model), "foolbox": search}
        case "min-norm-linf":
            return {"foolbox FMN": _foolbox(model, "LInfFMNAttack", None)}
        case "min-norm-l2":
            return {
                "foolbox FMN": _foolbox(model, "L2FMNAttack", None),
                "foolbox DDN": _foolbox(model, "DDNAttack", None),
            }
    raise ValueError(attack)
