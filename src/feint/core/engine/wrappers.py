"""The forms that PyTorch wraps, scripts and exports a network in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map


def unwrapped(model: Any) -> Any:
    """The module inside DataParallel, DDP, `torch.compile` or an exported program.

    Those wrappers would scatter batches over devices, or compile again for every batch size.
    """
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if type(model) in (nn.DataParallel, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if type(model).__module__ == "torch._dynamo.eval_frame" and isinstance(model, nn.Module):
        return unwrapped(model._orig_mod)
    return model


def source_class(model: Any) -> str:
    """The dotted name of a model's class, or of the class that it was scripted, traced or exported from."""
    if isinstance(model, torch.jit.ScriptModule):
        return model._c._type().qualified_name().removeprefix("__torch__.")
    if isinstance(model, torch.fx.GraphModule):
        for node in model.graph.nodes:
            for path, name in node.meta.get("nn_module_stack", {}).values():
                if not path:
                    return str(name)
    return f"{type(model).__module__}.{type(model).__name__}"


def exported_shape(model: Any) -> tuple[int | None, ...]:
    """The input shape of an exported program, with None where any size will do. Otherwise empty."""
    inputs = model.graph.find_nodes(op="placeholder") if isinstance(model, torch.fx.GraphModule) else ()
    shape = getattr(inputs[0].meta.get("val"), "shape", ()) if len(inputs) == 1 else ()
    return tuple(side if isinstance(side, int) else None for side in shape)


class FixedBatch(nn.Module):
    """Runs any number of images through a network that takes exactly `size`."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, images: Tensor) -> Any:
        count = len(images)
        filled = torch.cat([images, images[-1:].expand(-count % self.size, *images.shape[1:])])
        outputs = [self.network(group) for group in filled.split(self.size)]
        return tree_map(lambda *parts: torch.cat([self._rows(part) for part in parts])[:count], *outputs)

    def _rows(self, output: Tensor) -> Tensor:
        squeezed = self.size == 1 and output.shape[:1] != (1,)
        return output[None] if squeezed else output
