"""The report: gather the runs, describe each, and write the files."""

import importlib
import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from ._analysis import describe, summary_row
from ._series import Run
from ._tags import Roles, assign_roles, check_chosen_tags
from ._text import render


class TrainingReport:
    """What :func:`training_report` returns.

    Attributes:
        text: The report for people to read.
        data: The same facts as plain values, as in ``training_metrics.json``.
    """

    def __init__(self, data: dict[str, Any], runs: list[tuple[Run, Roles]]) -> None:
        self.data = data
        self.text = render(data)
        self._runs = runs

    def __str__(self) -> str:
        return self.text

    def save(self, directory: str | os.PathLike[str] | None = None) -> list[Path]:
        """Write the text, the JSON and the plot, by default beside the logs. Returns their paths."""
        folder = Path(self.data["directory"] if directory is None else directory).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        text_path = folder / "training_metrics_report.txt"
        json_path = folder / "training_metrics.json"
        plot_path = folder / "training_curves.png"
        text_path.write_text(self.text + "\n", encoding="utf-8", errors="backslashreplace")
        json_path.write_text(json.dumps(self.data, indent=2, allow_nan=False) + "\n", encoding="utf-8")

        _require("matplotlib", "The plot")
        from ._plot import draw

        draw(self._runs).savefig(plot_path, dpi=130)
        return [text_path, json_path, plot_path]


def training_report(
    directory: str | os.PathLike[str] = ".",
    *,
    train_tag: str | None = None,
    eval_tag: str | None = None,
    lr_tag: str | None = None,
) -> TrainingReport:
    """Analyse every TensorBoard run in ``directory`` and below it. Writes nothing.

    Args:
        directory: The folder to search.
        train_tag: Tag of the training loss. The usual names are found without it.
        eval_tag: Tag of the validation loss.
        lr_tag: Tag of the learning rate.

    Raises:
        FileNotFoundError: The folder does not exist or holds no event file.
        NotADirectoryError: ``directory`` is a file.
        ValueError: No run has a tag that was asked for.
        ImportError: The ``report`` extra is not installed.
    """
    _require("tensorboard", "The training report")
    from ._discovery import find_runs

    root = Path(os.path.abspath(Path(directory).expanduser()))
    runs, search_warnings = find_runs(root)
    chosen = Roles(train_tag, eval_tag, lr_tag)
    check_chosen_tags(chosen, {tag for run in runs for tag in run.scalars})
    with_roles = [(run, assign_roles(run.scalars, chosen, run.warnings)) for run in runs]
    described = [describe(run, roles) for run, roles in with_roles]
    data = {
        **described[0],
        "warnings": search_warnings + described[0]["warnings"],
        "generated_at": datetime.now().isoformat(),
        "directory": str(root),
        "comparison": [summary_row(run) for run in described],
        "runs": described,
    }
    return TrainingReport(data, with_roles)


def _require(package: str, purpose: str) -> None:
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}: pip install 'bigru_rt[report]' ({error})", name=package
        ) from error
