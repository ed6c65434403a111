"""The commands and their options."""

import shlex
import tempfile
from collections.abc import Callable
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import feint
from feint.cli.statuses import exit_statuses
from feint.core.errors import InputError

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_KINDS = ["models", "attacks", "defences", "proofs", "corruptions"]


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not option.multiple:  # click would keep the last one
                raise InputError(f"{option.opts[0]} is given more than once; give it once")
        return super().parse_args(ctx, args)


class _Feint(click.Group):
    command_class = _Command

    def invoke(self, ctx: click.Context) -> Any:
        with exit_statuses():
            return super().invoke(ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command"] = shlex.join(["feint", *args])
        return super().parse_args(ctx, args)


class _Train(_Command):
    """Takes its options from the recipe's fields, which load only when this command is asked for."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        from feint.core.training import Recipe

        if "epochs" not in {param.name for param in self.params}:
            for name, field in Recipe.model_fields.items():
                flag = "--attack" if name == "attacks" else f"--{name.replace('_', '-')}"
                plain = field.default in (None, False, [])
                text = f"{field.description} {'' if plain else f'Default: {field.default}.'}"
                kind: dict[str, Any] = {"is_flag": True} if field.annotation is bool else {"metavar": "VALUE"}
                self.params.append(click.Option([flag, name], multiple=name == "attacks", help=text, **kind))
        return super().get_params(ctx)


def _options(*options: Decorator) -> Decorator:
    def apply(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


_out = click.option(
    "--out",
    type=Path,
    metavar="DIR",
    help="The run folder; the same command resumes it. Default: a new one in runs/.",
)
_model = _options(
    click.argument("model"),
    click.option("--weights", metavar="PATH", help="A checkpoint, or a training run's folder."),
    click.option("--size", metavar="N|HxW", help="The model's input size."),
    click.option("--classes", metavar="FILE", help="Class names in the order of the model's outputs."),
    click.option(
        "--normalize", metavar="STATS", help="imagenet, false, or means then deviations: .5,.5,.5,.2,.2,.2"
    ),
    click.option(
        "--model-option", "options", multiple=True, metavar="KEY=VALUE", help="A setting of the model's own."
    ),
    click.option("--task", metavar="NAME", help="Such as segmentation or flow, where it does not follow."),
)
_subject = _options(
    _model,
    click.argument("data"),
    click.option("--name", metavar="TEXT", help="What tables and comparisons call the model."),
    click.option("--split", metavar="NAME", help="The part of the data set to use."),
    click.option("--labels", metavar="PATH", help="A file of labels or boxes, or a folder of masks."),
    click.option("--label-column", metavar="NAME", help="The column or entry that holds the class."),
    click.option("--label-order", metavar="ORDER", help="names, index, from-1, background or sorted."),
    click.option("--box", metavar="X,Y,W,H", help="The target in a video's first frame."),
)
_threat = _options(
    click.option(
        "--certify",
        metavar="METHOD[:KEY=VALUE,...]",
        help="Prove a classifier robust too: auto, ibp, crown or smoothing:sigma=X.",
    ),
    click.option(
        "--attack",
        multiple=True,
        metavar="NAME[:KEY=VALUE,...]",
        help="Repeatable. Default: auto; none for a clean run.",
    ),
    click.option("--eps", multiple=True, metavar="X[,X...]", help="Repeatable. The budgets, such as 4/255."),
    click.option(
        "--norm",
        metavar="NAME",
        help="linf (default), l2, l1, mean-l1, l0 (eps counts pixels) or patch (a share of the area).",
    ),
    click.option("--mask", metavar="FILE", help="A picture that is white where attacks may change pixels."),
    click.option(
        "--corruption",
        multiple=True,
        metavar="NAME[:severity=N]",
        help="Repeatable. Such as fog, or all. Without a severity, all five.",
    ),
    click.option(
        "--defence",
        "--defense",
        "defence",
        multiple=True,
        metavar="NAME[:KEY=VALUE,...]",
        help="Repeatable; each is attacked adaptively.",
    ),
)
_execution = _options(
    click.option("--limit", type=int, help="Use a seeded random sample of this size."),
    click.option("--seed", type=int, help="Decides the sample and all randomness. Default: 0."),
    click.option("--quantize", is_flag=True, help="Keep attacked images on the 8-bit grid."),
    click.option(
        "--save-images", is_flag=True, help="Save them losslessly under images/; implies --quantize."
    ),
    click.option(
        "--save-tensors", is_flag=True, help="Save the very inputs that were judged under tensors/."
    ),
    click.option(
        "--save-video", is_flag=True, help="Save attacked videos under videos/; implies --quantize."
    ),
    click.option("--fail-under", metavar="X", help="Exit with 1 if the worst headline is below X."),
    click.option("--fail-over", metavar="X", help="Exit with 1 if the worst headline is above X."),
    click.option(
        "--require", multiple=True, metavar="METRIC>=X", help="Repeatable. Exit with 1 unless this holds."
    ),
    click.option("--device", metavar="NAME", help="Default: a GPU when there is one."),
    click.option("--precision", metavar="auto|fp32", help="Of the search; verdicts are always float32."),
    click.option("--batch-size", type=int, help="Default: what fits."),
    click.option("--workers", type=int, help="Share the work between this many Ray workers."),
    click.option("--ray", metavar="ADDRESS", help="Join this Ray cluster."),
)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    given = {
        key: value
        for key, value in options.items()
        if value is not None and value is not False and value != ()
    }
    if isinstance(given.get("eps"), tuple):
        from feint.runs.study import split_budgets

        try:
            given["eps"] = [budget for text in given["eps"] for budget in split_budgets(text)]
        except ValueError as error:
            raise InputError(f"--eps {error}") from error
    if "options" in given:
        given["options"] = dict(pair.partition("=")[::2] for pair in given["options"])
    return {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}


def _destination(out: Path | None) -> dict[str, Any]:
    """The run folder, and the command that makes or resumes it."""
    command = click.get_current_context().meta["command"]
    if out is None:
        out = Path("runs", datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3])
        command += f" --out {out}"
        click.echo(f"To resume this run, add: --out {out}", err=True)
    return {"out": out, "command": command, "progress": True}


def _finish(evaluation: "feint.Evaluation") -> None:
    from feint.cli.printing import print_evaluation

    print_evaluation(evaluation)
    click.get_current_context().exit(1 if evaluation.failures else 0)


@click.group(cls=_Feint, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="feint")
def main() -> None:
    """Measure how far a vision model can be fooled by small changes to its input, and harden it.

    Exit status: 0 done; 1 gate missed or result inconclusive; 2 bad input; 3 a crash.
    """


@main.command()
@_out
def demo(out: Path | None) -> None:
    """Attack a classifier, a detector, a tracker and a flow model on built-in samples."""
    from feint.demo import studies

    if not (detection := bool(find_spec("transformers"))):
        click.echo("The detector is left out: it needs the 'hf' extra.", err=True)
    with tempfile.TemporaryDirectory() as samples:
        _finish(feint.run(studies(Path(samples), detection=detection), **_destination(out)))


@main.command("eval")
@_threat
@_subject
@_out
@_execution
def evaluate(out: Path | None, **options: Any) -> None:
    """Evaluate one model on one data set.

    MODEL is timm:NAME, hf:REPO, torchvision:NAME, ptlflow:NAME, a .onnx file, file.py:function,
    package.module:function, a training run's folder or a name from `feint list models`. DATA is a path.
    """
    _finish(feint.evaluate(**_given(options), **_destination(out)))


@main.command()
@_threat
@_subject
@_execution
def check(**options: Any) -> None:
    """Show how a model and its data are understood, and what `feint eval` would cost, without attacking."""
    click.echo(feint.check(**_given(options)))


@main.command()
@click.argument("study", type=click.Path(exists=True, dir_okay=False))
@click.option("--name", metavar="TEXT", help="The run's title.")
@_out
@_execution
def run(study: str, out: Path | None, **options: Any) -> None:
    """Run a study file: models, data, defences, attacks and budgets."""
    _finish(feint.run(study, **_given(options), **_destination(out)))


@main.command(cls=_Train)
@_subject
@_out
def train(out: Path | None, **options: Any) -> None:
    """Harden a model by adversarial training."""
    folder = feint.train(**_given(options), out=_destination(out)["out"], progress=True)
    click.echo(f"Weights and report: {folder}")


@main.command()
@_model
@click.option(
    "--out", type=Path, required=True, metavar="FILE", help="Ends in .onnx, .pt2, .safetensors or .pt."
)
def export(**options: Any) -> None:
    """Write a model, such as a training run's, with its normalisation inside."""
    click.echo(f"Model: {feint.export(**_given(options))}")


@main.command()
@click.argument("runs", nargs=-1, required=True, type=Path)
@click.option(
    "--out",
    type=Path,
    metavar="FILE",
    help="A page (.html), tables (.md, .tex) or charts with their data (.svg, .pdf). "
    "Default: the run's report.html; for several, comparison.html.",
)
def report(runs: tuple[Path, ...], out: Path | None) -> None:
    """Rebuild a run's report, or compare runs: the later ones against the first."""
    from feint.runs.reports import default_report

    click.echo(feint.write_report(runs, out))
    click.echo(f"Report: {out or default_report(runs)}")


@main.command("list")
@click.argument("kind", required=False, type=click.Choice(_KINDS, case_sensitive=False))
@click.argument("name", required=False)
def list_parts(kind: str | None, name: str | None) -> None:
    """Show what there is, and for which tasks and norms. With a NAME, explain its options."""
    from feint.cli.printing import listing

    click.echo("\n\n".join(table for each in ([kind] if kind else _KINDS) for table in listing(each, name)))
