"""Say what to do about a run's statistics."""

from collections.abc import Collection
from typing import Any

_HIGH_LOSS = 2.0
_LOW_LOSS = 0.5
_NOTABLE_RISE = 0.05  # of the best validation loss


def recommend(stats: dict[str, Any], tags: Collection[str], arguments: dict[str, Any]) -> list[str]:
    if "train_loss" not in stats and "eval_loss" not in stats:
        return _without_loss(tags, arguments)
    if "diverged" in stats:
        return _after_divergence(stats)
    return _on_training(stats) + _on_gap(stats) + _on_checkpoint(stats)


def _without_loss(tags: Collection[str], arguments: dict[str, Any]) -> list[str]:
    if set(tags) - {"hp_metric"}:  # Lightning logs this placeholder before training starts
        return ["No loss was recognised among the scalars. Name it with --train-tag or --eval-tag."]
    advice = "No training metrics yet: the run has not reached its first logging step, or stopped before it."
    if every := arguments.get("logging_steps"):
        advice += f" It has logging_steps={every}."
    return [advice]


def _after_divergence(stats: dict[str, Any]) -> list[str]:
    divergence = stats["diverged"]
    advice = [
        f"Training diverged: {divergence['tag']} was NaN or infinite at step {divergence['step']}. "
        "Lower the learning rate, clip the gradients, and check the data and any float16 arithmetic."
    ]
    if divergence["recovered"]:
        advice.append(
            "The loss was finite again by the end. Check the weights for NaN before deploying them."
        )
    else:
        advice.append("Do not deploy the last checkpoint.")
    if "best" in stats:
        advice.append(f"The lowest {stats['best']['tag']} was at step {stats['best']['step']}.")
    return advice


def _on_training(stats: dict[str, Any]) -> list[str]:
    if "train_loss" not in stats:
        return ["No training loss was found, so there is no overfitting check. Log one, or use --train-tag."]
    loss = stats["train_loss"]
    if loss["steps"] > 1 and loss["current"] > loss["initial"]:
        return ["The training loss is higher than at the start. Check the learning rate and the data."]
    if loss["current"] > _HIGH_LOSS:
        return [f"The training loss is still high (above {_HIGH_LOSS}). Training may need more time."]
    if loss["current"] < _LOW_LOSS:
        return [f"The training loss is low (below {_LOW_LOSS}). The model may be converging well."]
    return []


def _on_gap(stats: dict[str, Any]) -> list[str]:
    if "eval_loss" not in stats:
        return ["No validation loss was found, so overfitting cannot be seen. Log one, or use --eval-tag."]
    if "overfitting" not in stats:
        apart = "Training and validation cover no common steps, so there is no overfitting check."
        return [apart] if "train_loss" in stats else []
    status = stats["overfitting"]["status"]
    if status == "overfitting":
        advice = "Possible overfitting. Consider early stopping, more training data, dropout or weight decay."
        if stats["eval_loss"]["steps"] > 1 and _ends_at_its_best(stats["eval_loss"]):
            advice += " The validation loss has not risen, though, so the gap has done no harm yet."
        return [advice]
    validation = stats["eval_loss"]
    if validation["current"] - validation["min"] > _NOTABLE_RISE * abs(validation["min"]):
        return [
            "The gap is small, but the validation loss has risen from its best. More epochs may not help."
        ]
    if status == "underfitting":
        return [
            "Possible underfitting. Consider more epochs, a higher learning rate or a larger model. "
            "Dropout, label smoothing and averaging over an epoch also lift training above validation loss."
        ]
    return ["The validation loss is close to the training loss."]


def _on_checkpoint(stats: dict[str, Any]) -> list[str]:
    loss = stats.get("eval_loss")
    if loss is None or loss["steps"] < 2:
        return []
    if _ends_at_its_best(loss):
        return [f"The last evaluation (step {loss['current_step']}) has the lowest validation loss."]
    return [
        f"Prefer the checkpoint nearest step {loss['min_step']}: the validation loss was "
        f"{loss['min']:.6g} there and {loss['current']:.6g} at the end."
    ]


def _ends_at_its_best(loss: dict[str, Any]) -> bool:
    return loss["current"] == loss["min"]
