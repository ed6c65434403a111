import pytest
import torch

from feint.core.engine.cuda_graphs import CudaGraphed
from tests.training.toys import built, convnet, two_cues

pytestmark = pytest.mark.cuda


def passes(network, images):
    leaf = images.clone().requires_grad_()
    output = network(leaf)
    return output, torch.autograd.grad(output.square().sum(), leaf)[0]


@pytest.mark.parametrize("reads_back", [False, True])
def test_replay_follows_new_inputs_batch_sizes_and_weights(reads_back):
    model, calls = built(convnet).cuda().eval().requires_grad_(False), []

    def network(images):
        calls.append(len(images))
        return model(images) * (images.mean().item() if reads_back else 1)

    graphed = CudaGraphed(network)
    for seed, count in enumerate([8, 8, 3, 12, 5]):
        images = two_cues(count, seed)[0].cuda()
        model[1].weight.mul_(1.1)
        expected = passes(network, images)
        calls.clear()
        torch.testing.assert_close(passes(graphed, images), expected, atol=1e-3, rtol=1e-2)
        assert bool(calls) == (reads_back or seed in (0, 3))
