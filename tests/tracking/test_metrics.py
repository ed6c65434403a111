import gzip
import json

import numpy as np
import pytest

from feint.tracking import Box
from feint.tracking.data.clips import Clip, polygon_box
from feint.tracking.metrics import onepass, records, vot
from feint.tracking.protocol import Track


def close(value):
    return pytest.approx(value, abs=1e-5)


def one_pass(sequence, benchmark="otb"):
    flags = {"cover.label": np.array(sequence["cover"])} if "cover" in sequence else {}
    track = Track([Box(*box) for box in sequence["result"]], frame_size=sequence.get("resolution"))
    return records.scores(Clip("name", benchmark, [], sequence["groundtruth"], flags), track)


def with_resets(sequence):
    entries = [Box(*row) if len(row) > 1 else vot.Mark(row[0]) for row in sequence["result"]]
    tags = {
        name: np.pad(flags, (0, len(entries) - len(flags)))
        for name, flags in sequence.get("tags", {}).items()
    }
    scores = vot.measure(entries, sequence["groundtruth"], (sequence["width"], sequence["height"]))
    return scores | {"frames": len(entries), "tags": vot.tag_strings(tags)}


def test_one_pass_scores_worked_by_hand():
    truth = [[0, 0, 10, 10]] * 3 + [[0, 0, 0, 0]]
    scores = one_pass({"groundtruth": truth, "result": [truth[0], [0, 0, 10, 5], [21, 0, 10, 10], truth[0]]})
    assert scores["success"] == close((20 + 10) / 21 / 4)
    assert (scores["precision"], scores["ao"], scores["sr50"]) == (0.5, 0.25, 0)
    assert scores["overlaps"] == [1, 0.5, 0, None]


def test_expected_overlap_worked_by_hand():
    # Overlap 1 for two frames and then a failure; after the restart, overlap 0.5 to the end.
    overlaps = [None, 1, 1, None, None, None, None, None, None, 0.5, 0.5]
    curve = vot.expected_curve([vot.expectation({"overlaps": overlaps, "failed_at": [3]})])
    assert curve[1:5].tolist() == close([0.75, 0.75, 2 / 3, 2 / 4])


def test_one_pass_scores_equal_the_toolkits(golden):
    sequences = golden["ope"]["sequences"]
    for name, sequence in sequences.items():
        scores = one_pass(sequence, "lasot")
        assert scores["success_curve"] == close(sequence["got10k"]["success_curve"])
        assert scores["precision"] == close(sequence["got10k"]["precision_20"])
        if name != "zero_coordinate":  # pysot takes a target at the frame's edge to be absent
            assert scores["norm_precision"] == close(sequence["pysot"]["norm_precision_0.2"])
    overall = onepass.summarise([one_pass(sequence) for sequence in sequences.values()])
    assert overall["success"].value == close(golden["ope"]["overall"]["got10k"]["success_auc"])
    assert overall["precision"].value == close(golden["ope"]["overall"]["got10k"]["precision_20"])


def test_got10k_scores_equal_the_toolkits(golden):
    metrics = onepass.summarise([one_pass(each, "got10k") for each in golden["got10k"]["sequences"].values()])
    expected = golden["got10k"]["expected"]
    assert [metrics[name].value for name in ("ao", "sr50", "sr75")] == close(
        [expected["ao"], expected["sr_0.5"], expected["sr_0.75"]]
    )


def test_polygons_equal_the_toolkits(golden):
    for case in golden["polygon_overlap"]:
        assert vot.overlap(case["a"], case["b"], case["image_wh"]) == close(case["pysot_raster"]), case[
            "case"
        ]
    for case in golden["polygon_to_box"]:
        box = polygon_box(case["polygon"])
        assert [*box.centre, *box[2:]] == close(case["cx_cy_w_h"])


def test_a_small_vot_run_equals_the_toolkits(golden):
    small = golden["vot_small"]
    scored = [with_resets(sequence) for sequence in small["sequences"].values()]
    metrics, (shortest, longest) = vot.summarise(scored), small["eao_interval"]
    assert "eao" not in metrics  # no sequence has 100 frames
    for name in ("accuracy", "failures", "robustness"):
        assert metrics[name].value == close(small["expected"][name])
    assert vot.eao([vot.expectation(each, longest=longest) for each in scored], shortest) == close(
        small["expected"]["eao"]
    )


def test_the_real_vot2018_run_equals_the_toolkits(shared, golden):
    expected = golden["vot2018_real"]
    sequences = json.loads(gzip.decompress((shared / expected["data"]).read_bytes()))["sequences"]
    scored = {name: with_resets(sequence) for name, sequence in sequences.items()}
    for name, estimate in vot.summarise(list(scored.values())).items():
        assert estimate.value == close(expected[name])
        assert estimate.low < estimate.value < estimate.high
    for name, values in expected["per_sequence"].items():
        assert {key: scored[name][key] for key in values} == close(values)
    for tag, value in expected["eao_by_tag"].items():
        assert vot.eao([vot.expectation(each, tag=tag) for each in scored.values()]) == close(value)


def test_normalised_precision_at_a_fifth_and_as_the_curves_mean():
    truth = [[0, 0, 100, 100]] * 2
    scores = one_pass({"groundtruth": truth, "result": [truth[0], [30.5, 0, 100, 100]]}, "lasot")
    assert (scores["norm_precision"], scores["norm_precision_auc"]) == (0.5, close((51 + 20) / 102))


def test_eao_is_averaged_over_the_years_own_lengths():
    overlaps = [None] + [1.0] * 49 + [0.0] * 250
    record = {"overlaps": overlaps, "failed_at": [], "frames": 300, "eao_lengths": [46, 291]}
    expected = np.mean([min(49 / (length - 1), 1) for length in range(46, 292)])
    assert vot.eao([vot.expectation(record)], vot.headline([record])[1]) == close(expected)
