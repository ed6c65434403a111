"""The report's figures for one model on one data set."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from feint.core.figures import Bars, Figure, Gallery, Lines, Picture, Series, Strip, showing
from feint.core.grouping import grouped
from feint.core.task import Finished
from feint.flow.charts.pictures import CLEAN
from feint.flow.metrics.detectors import DETECTORS
from feint.flow.metrics.measures import HORIZON
from feint.flow.metrics.records import METRICS, SHOWN_CATEGORIES, mean_shifts

SHOWN_PAIRS = 2

_GALLERIES = {
    "flow": (
        "Flow",
        "Hue is direction and saturation is speed, on one scale for each pair; darker colours lie beyond it. "
        "The figures are the shift on the target.",
    ),
    "change": ("The change to the first frame", "Magnified around mid-grey."),
    "collision": (
        "Time to collision",
        f"Bright is imminent; black is receding, or {HORIZON} frames (10 s on KITTI) or more away.",
    ),
}


def figures(finished: Sequence[Finished]) -> list[Figure]:
    attacked = [each for each in finished if _is_attack(each)]
    return [
        *_galleries(attacked or finished[:1]),
        *_categories(attacked),
        *_alpha_curves(attacked),
        *_trade_offs(attacked),
    ]


def _is_attack(finished: Finished) -> bool:
    return finished.result.attack.partition(":")[0] != "none"


def _name(finished: Finished, among: Sequence[Finished]) -> str:
    result = finished.result
    attack = result.attack
    if attack.startswith("consistent") and "alpha=" not in attack:  # labels leave defaults out
        attack += f"{',' if ':' in attack else ':'}alpha={result.settings['alpha']:g}"
    return attack if len({each.result.budget for each in among}) == 1 else f"{attack} at {result.budget}"


def _galleries(shown: Sequence[Finished]) -> Iterator[Gallery]:
    by_pair = defaultdict(list)
    for each in shown:
        for strip in each.strips:
            by_pair[strip.title].append((each, strip.pictures))
    for kind, (title, caption) in _GALLERIES.items():
        strips = []
        for pair, results in list(by_pair.items())[:SHOWN_PAIRS]:
            pictures = [results[0][1][CLEAN[kind]]]
            for each, own in results:
                if _is_attack(each):
                    picture = own[CLEAN[kind] + 1]
                    words = ", ".join(filter(None, (_name(each, shown), picture.caption)))
                    pictures.append(Picture(image=picture.image, caption=words))
            strips.append(Strip(title=pair, pictures=pictures))
        if strips and (kind != "change" or _is_attack(shown[0])):
            cut = showing(len(strips), max(each.result.n for each in shown), "pairs")
            yield Gallery(title=title, caption=caption + cut, strips=strips, wide=True)


def category_bars(title: str, present: list[str], shifts: Iterable[tuple[str, dict[str, float]]]) -> Bars:
    """`shifts` holds each series' label and its mean shift by category."""
    return Bars(
        title=title,
        caption="Each category's mean over the pairs that show it.",
        categories=present,
        y_label="Shift from the clean flow (px)",
        series=[Series(label=label, y=list(map(means.get, present))) for label, means in shifts],
    )


def _categories(shown: Sequence[Finished]) -> Iterator[Bars]:
    shifts = [(_name(each, shown), mean_shifts(each.records(), SHOWN_CATEGORIES)) for each in shown]
    if present := [name for name in SHOWN_CATEGORIES if any(name in means for _, means in shifts)]:
        yield category_bars("Shift by category", present, shifts)


def _alpha_curves(attacked: Sequence[Finished]) -> Iterator[Lines]:
    def rest(each: Finished) -> str:
        return repr((each.result.budget, each.result.settings | {"alpha": None, "detect": None}))

    weighted = [each for each in attacked if "alpha" in each.result.settings]
    for group in grouped(weighted, rest).values():
        by_alpha = {each.result.settings["alpha"]: each.result for each in group}
        alphas, about = sorted(alpha for alpha in by_alpha if alpha > 0), group[0].result
        if len(alphas) < 2:
            continue
        series = []
        for name in ("target_shift", "off_target_shift"):
            if name in about.metrics:
                series.append(
                    Series.of(METRICS[name].label, [by_alpha[a].metrics[name] for a in alphas], x=alphas)
                )
                if 0 in by_alpha:
                    level = [by_alpha[0].metrics[name].value] * 2
                    label = f"{METRICS[name].label}, alpha 0"
                    series.append(Series(label=label, x=[alphas[0], alphas[-1]], y=level, dashed=True))
        yield Lines(
            title="Shift against alpha",
            caption="Target {target}, perturbing {perturb}, at {}.".format(about.budget, **about.settings),
            x_label="alpha",
            y_label="Shift from the clean flow (px)",
            series=series,
            log_x=True,
        )


def _trade_offs(attacked: Sequence[Finished]) -> Iterator[Lines]:
    scored = [each for each in attacked if DETECTORS.keys() <= each.result.metrics.keys()]
    groups = grouped(
        sorted(scored, key=lambda f: f.result.eps), lambda f: repr((f.result.settings, f.result.norm))
    )
    sweeps = [group for group in groups.values() if len(group) > 1] or list(groups.values())
    cut = showing(len(sweeps), len(groups), "attacks: those that ran at several budgets")
    for name, label in DETECTORS.items() if len(scored) > 1 else ():
        series = []
        for group in sweeps:
            metrics = [each.result.metrics for each in group]
            x = [metrics[0][f"clean_{name}"].value, *(each[name].value for each in metrics)]
            y = [0, *(each["ttc_error"].value for each in metrics)]
            series.append(Series(label=_name(group[0], group[:1]), x=x, y=y))
        yield Lines(
            title=f"{label} and TTC error",
            caption="From the clean pairs through each budget. Up and left is more harm, less noticed." + cut,
            x_label=label,
            y_label="TTC error on the target",
            series=series,
            percent=True,
        )
