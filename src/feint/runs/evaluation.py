"""What an evaluation returns to Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from tabulate import tabulate
from torch import Tensor

from feint import report
from feint.core.errors import InputError, import_extra
from feint.core.io.files import entries, safe_name
from feint.core.stats import Estimate
from feint.core.summary import PROVED, REPORT_FILE, ClassResult, Cost, Result, Summary
from feint.report.documents import in_markdown
from feint.runs.gate import check_gates, worst_result


@dataclass(repr=False)
class Evaluation:
    summary: Summary
    folder: Path | None

    @property
    def failures(self) -> list[str]:
        """Missed gates and inconclusive results; empty when the run passes."""
        return check_gates(self.summary)[0]

    @property
    def passed(self) -> list[str]:
        """For each gate that passed, what was compared."""
        return check_gates(self.summary)[1]

    @property
    def results(self) -> list[Result]:
        """One for each model, data set, defence, attack and budget, in the order given."""
        return self.summary.results

    @property
    def _all(self) -> list[Result]:
        return [*self.results, *self.summary.proofs, *self.summary.corruptions]

    @property
    def metrics(self) -> dict[str, Estimate]:
        """The worst case per example over the attacks; of several models or budgets, the worst one's."""
        proved = min(
            (proof.metrics for proof in self.summary.proofs),
            key=lambda each: each[PROVED[0]].value,
            default={},
        )
        means = self.summary.corruption_means
        corrupted = worst_result(self.summary, means).metrics if means else {}
        own = worst_result(self.summary).metrics if self.results else {}
        return (
            own
            | {name: each for name, each in corrupted.items() if name not in own}
            | {name: proved[name] for name in PROVED if name in proved}
        )

    @property
    def classes(self) -> list[ClassResult]:
        """The figures by class behind `metrics`, the weakest first."""
        return worst_result(self.summary).classes if self.results else []

    def tensors(self, result: int | Result = 0) -> dict[str, Tensor]:
        """The inputs that one of `results` was judged on, by example, from a run with `save_tensors`."""
        folders = (self.results[result] if isinstance(result, int) else result).folders
        if self.folder is None or "tensors" not in folders:
            raise InputError("this result has no tensors; run an attack with `out` and save_tensors=True")
        files = entries(self.folder / "tensors" / safe_name(Path(folders["tensors"]).name))
        return {name: pixels for path in files for name, pixels in load_file(path).items()}

    @property
    def cost(self) -> Cost:
        return sum((result.cost for result in self._all), Cost())

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for result in self._all for warning in result.warnings))

    @property
    def report(self) -> Path | None:
        return self.folder and self.folder / REPORT_FILE

    def to_dataframe(self) -> Any:
        """A pandas row for each result; each metric has columns ``name``, ``name_low`` and ``name_high``."""
        about = {"task", "model", "data", "defence", "attack", "norm", "eps", "source", "n"}
        rows = [result.model_dump(include=about) | result.cost.model_dump() for result in self._all]
        for row, result in zip(rows, self._all, strict=True):
            for name, estimate in result.metrics.items():
                row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
        return import_extra("pandas", "pandas").DataFrame(rows)

    def to_markdown(self) -> str:
        header, rows = report.table(self.summary)
        cells = [list(map(in_markdown, row)) for row in rows]
        return tabulate(cells, header, "github", disable_numparse=True)

    def to_latex(self) -> str:
        header, rows = report.table(self.summary)
        return tabulate(rows, header, "latex_booktabs", disable_numparse=True)

    def _repr_html_(self) -> str:
        return report.table_html(self.summary)

    def __repr__(self) -> str:
        return "\n\n".join([*report.text_tables(self.summary), "\n".join(report.verdict(self.summary))])
