import feint
from feint.core.io.images import read_image


def test_fgsm_beats_noise_on_the_published_raft(shared):
    frames = tuple(
        read_image(shared / f"data/kitti2015/training/image_2/000000_{number}.png")[:, 170:330, 480:736]
        for number in (10, 11)
    )
    weights = shared / "data/weights/flow/raft-small.pth"
    run = feint.evaluate(
        "raft_small", frames, ["noise", "fgsm"], weights=weights, eps=1 / 255, precision="fp32"
    )
    noise, fgsm = (result.metrics["target_shift"].value for result in run.results)
    assert fgsm > 1.5 * noise > 0
