"""Lay the report's data out as plain text."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

_WIDTH = 100
_MODEL_LABELS = {
    "architectures": "Architecture",
    "model_type": "Type",
    "hidden_size": "Hidden size",
    "num_hidden_layers": "Layers",
    "num_attention_heads": "Attention heads",
    "max_position_embeddings": "Maximum context",
    "vocab_size": "Vocabulary",
    "quantization_config": "Quantization",
}
_TRAINING_LABELS = {
    "learning_rate": "Learning rate",
    "per_device_train_batch_size": "Batch size",
    "num_train_epochs": "Epochs",
    "warmup_steps": "Warmup steps",
    "logging_steps": "Logging steps",
    "eval_steps": "Eval steps",
    "save_steps": "Save steps",
    "fp16": "FP16",
    "bf16": "BF16",
    "push_to_hub": "Push to Hub",
    "hub_model_id": "Hub model ID",
}
_LISTED_SETTINGS = 60
_METHODS = {
    "same step": "at step {train_step}",
    "interpolated": "at step {train_step}, interpolated between its neighbours",
    "nearest step": "at step {train_step}, the last one logged",
    "smoothed": "at step {train_step}, from a line through the noisy points around it",
    "same time": "at step {train_step}, matched by time since the step counters differ",
}


def render(data: dict[str, Any]) -> str:
    runs = data["runs"]
    lines = _banner("TRAINING METRICS REPORT")
    lines += [f"Logs: {data['directory']}", f"Generated: {data['generated_at'][:19].replace('T', ' ')}", ""]
    lines += _section("Warnings", _warnings([w for w in data["warnings"] if w not in runs[0]["warnings"]]))
    if len(runs) > 1:
        lines += _section(f"Comparison of {len(runs)} runs, newest first", _comparison(data["comparison"]))
    for run in runs:
        lines += _run(run)
    return "\n".join(lines).rstrip()


def _run(run: dict[str, Any]) -> list[str]:
    stats, config = run["stats"], run["config"]
    overview = [("Status", run["status"]), ("Last event", _setting(run["last_event_at"]))]
    if best := stats.get("best"):
        overview.append(("Best step", f"{best['step']} ({best['tag']} {_number(best['loss'])})"))
    lines = [*_banner(f"RUN {run['name']}"), *_table(overview), ""]
    lines += _section("Warnings", _warnings(run["warnings"]))
    lines += _section("Model configuration", _settings(config.get("model_config", {}), _MODEL_LABELS))
    lines += _section("Training configuration", _settings(config.get("training_args", {}), _TRAINING_LABELS))
    for key, title, body in (
        ("train_loss", "Training loss", _loss),
        ("eval_loss", "Validation loss", _loss),
        ("learning_rate", "Learning rate", _learning_rate),
    ):
        if key in stats:
            lines += _section(f"{title} ({stats[key]['tag']})", body(stats[key]))
    if "overfitting" in stats:
        lines += _section("Overfitting check", _overfitting(stats["overfitting"]))
    lines += _section("All scalars", _scalars(run["metrics"]["scalars"]))
    advice = [
        textwrap.fill(item, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
        for item in run["recommendations"]
    ]
    return lines + _section("Recommendations", advice)


def _comparison(rows: list[dict[str, Any]]) -> list[str]:
    figures = ("train_loss", "eval_loss", "best_eval_loss", "best_step")
    heading = ("Run", "Status", "Training", "Validation", "Best validation", "At step")
    lines = _table([heading, *((r["name"], r["status"], *(_number(r[k]) for k in figures)) for r in rows)])
    ranked = [row for row in rows if row["best_eval_loss"] is not None]
    if len(ranked) > 1:
        winner = min(ranked, key=lambda row: row["best_eval_loss"])
        lines += ["", f"  Lowest validation loss: {winner['name']}, at step {winner['best_step']}"]
    return lines


def _settings(config: dict[str, Any], labels: dict[str, str]) -> list[str]:
    shown = {key: _setting(value) for key, value in config.items()}
    batch, accumulation = config.get("per_device_train_batch_size"), config.get("gradient_accumulation_steps")
    if isinstance(batch, int) and isinstance(accumulation, int):
        shown["per_device_train_batch_size"] = (
            f"{batch} x {accumulation} accumulated = {batch * accumulation}"
        )
    if isinstance(quantization := config.get("quantization_config"), dict):
        shown["quantization_config"] = _quantization(quantization)

    rows = [(label, shown[key]) for key, label in labels.items() if key in shown]
    others = [(key, text) for key, text in shown.items() if key not in labels]
    # Hugging Face logs every default, which would bury the settings that matter.
    limit = 0 if config.keys() & {"transformers_version", "hub_strategy"} else _LISTED_SETTINGS
    lines = _table(rows + others[:limit])
    if len(others) > limit:
        lines.append(f"  ({len(others) - limit} more in training_metrics.json)")
    return lines


def _quantization(options: dict[str, Any]) -> str:
    if options.get("load_in_4bit"):
        return f"4-bit {str(options.get('bnb_4bit_quant_type', '')).upper()}".strip()
    return "8-bit" if options.get("load_in_8bit") else str(options.get("quant_method", "none"))


def _loss(loss: dict[str, Any]) -> list[str]:
    return _table(
        [
            ("Current", f"{_logged(loss['current'])} at step {loss['current_step']}"),
            ("Initial", _logged(loss["initial"])),
            ("Improvement", _with_percent(loss["improvement"], loss["improvement_pct"])),
            ("Minimum", "-" if loss["min"] is None else f"{_number(loss['min'])} at step {loss['min_step']}"),
            ("Maximum", _number(loss["max"])),
            (
                "Perplexity",
                "-" if loss["perplexity"] is None else f"{loss['perplexity']:.6g} if cross-entropy",
            ),
            ("Points", str(loss["steps"])),
        ]
    )


def _learning_rate(rate: dict[str, Any]) -> list[str]:
    labels = {"current": "Current", "initial": "Initial", "max": "Maximum"}
    return _table([(label, _logged(rate[key])) for key, label in labels.items()])


def _overfitting(check: dict[str, Any]) -> list[str]:
    rows = [("Status", check["status"])]
    if "method" in check:
        rows += [
            ("Validation", f"{_number(check['eval_loss'])} at step {check['step']}"),
            ("Training", f"{_number(check['train_loss'])} {_METHODS[check['method']].format(**check)}"),
            ("Gap", _with_percent(check["gap"], check["gap_pct"])),
        ]
    return _table(rows)


def _scalars(scalars: dict[str, dict[str, Any]]) -> list[str]:
    rows = [
        (
            tag,
            _logged(scalar["latest"]),
            *(_number(scalar[k]) for k in ("latest_step", "min", "max", "count")),
        )
        for tag, scalar in scalars.items()
    ]
    return _table([("Tag", "Latest", "Step", "Minimum", "Maximum", "Points"), *rows]) if rows else []


def _warnings(warnings: list[str]) -> list[str]:
    return [f"  - {warning}" for warning in warnings]


def _setting(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list) and value:
        return ", ".join(map(_setting, value))
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return "-" if value is None else " ".join(str(value).split())


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _logged(value: float | None) -> str:
    return "not finite" if value is None else _number(value)


def _with_percent(value: float | None, percent: float | None) -> str:
    return _number(value) if percent is None else f"{_number(value)} ({percent:.2f}%)"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _banner(title: str) -> list[str]:
    return ["=" * _WIDTH, title, "=" * _WIDTH]


def _section(title: str, body: list[str]) -> list[str]:
    return [title, "-" * _WIDTH, *body, ""] if body else []
