"""Made-up run folders, from one result to a study that uses every part of the page."""

import base64
import io
import math

from PIL import Image

from feint.core.figures import (
    FIGURES,
    FIGURES_FILE,
    Bars,
    Gallery,
    Lines,
    Picture,
    Radar,
    Series,
    Strip,
    Table,
)
from feint.core.stats import Estimate, rate
from feint.core.summary import SUMMARY_FILE, Comparison, Cost, Metric, Result, Summary

MEASURES = {
    "robust_accuracy": Metric(
        label="Robust accuracy", better="higher", unit="percent", clean="clean_accuracy"
    ),
    "clean_accuracy": Metric(label="Clean accuracy", better="higher", unit="percent"),
    "success_rate": Metric(label="Success rate", better="lower", unit="percent"),
    "transfer_rate": Metric(label="Transfer rate", better="lower", unit="percent"),
    "target_shift": Metric(label="Target shift", better="lower", unit="px"),
}


def result(model="net", attack="pgd", levels=4, robust=20, clean=90, **fields):
    metrics = {
        "robust_accuracy": rate(robust, 100),
        "clean_accuracy": rate(clean, 100),
        "success_rate": rate(clean - robust, clean),
    }
    usual = {"task": "classification", "data": "photos", "norm": "linf", "n": 100, "metrics": metrics}
    usual |= {"headline": "robust_accuracy", "cost": Cost(seconds=3.14, forward=1420, backward=170)}
    return Result(model=model, attack=attack, eps=levels / 255, **usual | fields)


def flow(model, shift):
    metrics = {"target_shift": Estimate(value=shift, low=shift - 1, high=shift + 1, n=5)}
    return result(model, task="flow", data="kitti", metrics=metrics, headline="target_shift")


def transfer(source, target, fooled, of):
    metrics = {"transfer_rate": rate(fooled, of)}
    return result(target, source=source, role="transfer", metrics=metrics, headline="transfer_rate")


def summary(*results, **fields):
    """Unless `worst_case` is given, each attack stands as its own worst case."""
    alone = [r.model_copy(update={"role": "worst"}) for r in results if r.headline and r.eps and not r.source]
    usual = {"complete": True, "worst_case": alone, "measures": MEASURES, "command": "feint run study.toml"}
    return Summary(results=list(results), **usual | fields)


def save(folder, summary, figures=()):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SUMMARY_FILE).write_text(summary.model_dump_json(), encoding="utf-8")
    (folder / FIGURES_FILE).write_bytes(FIGURES.dump_json(list(figures)))
    return folder


def picture(caption, side=96):
    buffer = io.BytesIO()
    Image.effect_noise((side, side), 60).save(buffer, "jpeg")
    uri = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return Picture(image=uri, caption=caption)


def figures(text="Sample", section="net on photos"):
    """One of each kind, with `text` wherever a user's words can go."""
    about = {"title": text, "caption": text, "section": section}
    categories = [text, "occlusion", "fast motion", "out-of-plane rotation", "scale"]
    spread = [
        Series(label=text, y=[0.7, 0.6, None, 0.5, 0.65], dashed=True),
        Series(label="pgd", y=[0.2, 0.1, 0.3, 0.2, 0.1], low=[0.05] * 5, high=[0.35] * 5),
    ]
    curve = Series(label=text, x=[0.01, 0.1, 1, 10, 100], y=[0.9, 0.8, None, 0.3, 0.1])
    strip = Strip(title=text, pictures=[picture(text), picture("change x 32"), picture("attacked")])
    return [
        Lines(**about, x_label=text, y_label=text, series=[curve], log_x=True, percent=True),
        Bars(**about, categories=categories, y_label=text, series=spread),
        Radar(**about, categories=categories, series=spread),
        Table(**about, header=[text, "count"], rows=[[text, "3"]]),
        Gallery(**about, strips=[strip] * 4),
    ]


def study(models=5, name="timm:deit_small_patch16_224.fb_in1k"):
    """Each model under five attacks and two budgets, with a defence, paired tests and transfer."""
    names = [f"{name}-{index}" for index in range(models)]
    attacks = ["noise", "fgsm", "pgd:steps=40", "cw", "auto"]

    def left(model, attack, levels):
        return round(88 * math.exp(-attack * levels / (3 + 4 * (model % 9))))

    results, worst = [], []
    for m, model in enumerate(names):
        for levels in (2, 4):
            results += [result(model, attack, levels, left(m, a, levels)) for a, attack in enumerate(attacks)]
            worst.append(result(model, " + ".join(attacks), levels, left(m, 4.2, levels), role="worst"))
    defended = result(
        names[0], "auto", robust=2, clean=85, defence="jpeg", warnings=[f"{name} rounds inputs"]
    )
    transfers = [
        transfer(a, b, 9 * (i + j), 80) for i, a in enumerate(names[:4]) for j, b in enumerate(names[:4])
    ]
    test = Comparison(
        **result(attack="auto").model_dump(include={"data", "defence", "attack", "norm", "eps"}),
        metric="robust_accuracy",
        first=names[0],
        second=names[1],
        difference=Estimate(value=-0.09, low=-0.15, high=-0.04, n=100),
        p_value=0.004,
    )
    return summary(
        *results,
        defended,
        *transfers,
        worst_case=[*worst, defended.model_copy(update={"role": "worst"})],
        context=[result(names[0], "auto", robust=71, clean=85, defence="jpeg", role="unaware")],
        comparisons=[test],
        environment={"torch": "2.6", "device": name},
    )
