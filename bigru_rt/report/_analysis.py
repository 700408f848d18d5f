"""Work out a run's statistics, as plain values that strict JSON can hold."""

import math
from datetime import UTC, datetime
from typing import Any

from ._advice import recommend
from ._alignment import latest_pair
from ._series import Point, Run, Series, finite
from ._tags import Roles

_OVERFITTING_GAP = 0.2  # of the training loss
_LARGEST_EXPONENT = 709  # exp() of more overflows


def describe(run: Run, roles: Roles) -> dict[str, Any]:
    stats = _statistics(run.scalars, roles)
    return {
        "name": run.name,
        "status": "diverged"
        if "diverged" in stats
        else stats.get("overfitting", {}).get("status", "unknown"),
        "last_event_at": _timestamp(run.last_event),
        "files": run.files,
        "config": run.config,
        "metrics": {"scalars": {tag: _scalar(series) for tag, series in run.scalars.items()}},
        "stats": stats,
        "recommendations": recommend(stats, run.scalars, run.config.get("training_args", {})),
        "warnings": run.warnings,
    }


def summary_row(run: dict[str, Any]) -> dict[str, Any]:
    """One line of the comparison, from what :func:`describe` returned."""
    training, validation = (run["stats"].get(key, {}) for key in ("train_loss", "eval_loss"))
    return {
        "name": run["name"],
        "status": run["status"],
        "train_loss": training.get("current"),
        "eval_loss": validation.get("current"),
        "best_eval_loss": validation.get("min"),
        "best_step": validation.get("min_step"),
    }


def best_point(series: Series) -> Point | None:
    return min(finite(series), key=lambda point: point.value, default=None)


def _statistics(scalars: dict[str, Series], roles: Roles) -> dict[str, Any]:
    stats: dict[str, Any] = {}
    losses = {"train_loss": roles.train_loss, "eval_loss": roles.eval_loss}
    for key, tag in losses.items():
        if tag is None:
            continue
        stats[key] = _loss(tag, scalars[tag])
        if best := best_point(scalars[tag]):  # validation comes second, so it decides where there is any
            stats["best"] = {
                "tag": tag,
                "step": best.step,
                "loss": best.value,
                "perplexity": _perplexity(best.value),
            }
        if "diverged" not in stats and (divergence := _divergence(tag, scalars[tag])):
            stats["diverged"] = divergence
    if roles.learning_rate is not None:
        stats["learning_rate"] = _learning_rate(roles.learning_rate, scalars[roles.learning_rate])
    if roles.train_loss is not None and roles.eval_loss is not None:
        if "diverged" in stats:
            stats["overfitting"] = {"gap": None, "gap_pct": None, "status": "diverged"}
        elif check := _overfitting(scalars[roles.train_loss], scalars[roles.eval_loss]):
            stats["overfitting"] = check
    return stats


def _scalar(series: Series) -> dict[str, Any]:
    values = [point.value for point in finite(series)]
    return {
        "latest": _number(series[-1].value),
        "latest_step": series[-1].step,
        "count": len(series),
        "first": _number(series[0].value),
        "first_step": series[0].step,
        "min": min(values, default=None),
        "max": max(values, default=None),
        "non_finite": len(series) - len(values),
    }


def _loss(tag: str, series: Series) -> dict[str, Any]:
    first, last, best = series[0], series[-1], best_point(series)
    return {
        "tag": tag,
        "current": _number(last.value),
        "current_step": last.step,
        "initial": _number(first.value),
        "improvement": _number(first.value - last.value),
        "improvement_pct": _percent(first.value - last.value, first.value),
        "min": best.value if best else None,
        "min_step": best.step if best else None,
        "max": max((point.value for point in finite(series)), default=None),
        "steps": len(series),
        "perplexity": _perplexity(last.value),
    }


def _learning_rate(tag: str, series: Series) -> dict[str, Any]:
    return {
        "tag": tag,
        "current": _number(series[-1].value),
        "initial": _number(series[0].value),
        "final": _number(series[-1].value),
        "max": max((point.value for point in finite(series)), default=None),
        "steps": len(series),
    }


def _divergence(tag: str, series: Series) -> dict[str, Any] | None:
    first = next((point for point in series if not math.isfinite(point.value)), None)
    if first is None:
        return None
    return {"tag": tag, "step": first.step, "recovered": math.isfinite(series[-1].value)}


def _overfitting(training: Series, validation: Series) -> dict[str, Any] | None:
    pair = latest_pair(training, validation)
    if pair is None:
        return None
    base = pair.training.value
    gap = pair.validation.value - base
    return {
        "gap": _number(gap),
        "gap_pct": _percent(gap, base),
        "status": "overfitting"
        if gap > _OVERFITTING_GAP * abs(base)
        else "ok"
        if gap > 0
        else "underfitting",
        "step": pair.validation.step,
        "eval_loss": pair.validation.value,
        "train_step": pair.training.step,
        "train_loss": _number(base),
        "method": pair.method,
    }


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _percent(part: float, whole: float) -> float | None:
    return _number(100 * part / abs(whole)) if whole else None


def _perplexity(loss: float) -> float | None:
    """A negative loss is no cross-entropy, so it has no perplexity."""
    return math.exp(loss) if 0 <= loss <= _LARGEST_EXPONENT else None


def _timestamp(wall_time: float) -> str | None:
    try:
        return datetime.fromtimestamp(wall_time, UTC).isoformat(timespec="seconds") if wall_time else None
    except (ValueError, OverflowError, OSError):  # some writers count milliseconds
        return None
