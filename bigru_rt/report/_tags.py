"""Recognise which tags hold the training loss, the validation loss and the learning rate."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ._series import Series

TRAINING = {"train", "training", "trn", "tr"}
VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "dev"}
HELD_OUT = VALIDATION | {"test", "testing"}
_LOSS = {"loss", "losses", "nll", "cost"}
_PER_BATCH = {"step", "steps", "batch", "iter", "iteration", "iterations"}
_FILLER = _PER_BATCH | {"epoch", "total", "avg", "average", "mean", "running", "per", "metrics", "data"}
_NOT_A_RATE = {"momentum", "decay", "weight", "scale", "ratio", "factor"}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


class Roles(NamedTuple):
    """The tag that plays each part, if any."""

    train_loss: str | None
    eval_loss: str | None
    learning_rate: str | None


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def check_chosen_tags(chosen: Roles, tags: Collection[str]) -> None:
    for tag, folders in zip(chosen, (TRAINING, HELD_OUT, TRAINING)):
        if tag is not None and _look_up(tag, tags, folders) is None:
            raise ValueError(
                f"no run has a scalar '{tag}'; the tags are: {', '.join(sorted(tags)) or 'none'}"
            )


def assign_roles(scalars: dict[str, Series], chosen: Roles, warnings: list[str]) -> Roles:
    def pick(tag: str | None, folders: set[str], guess: str | None) -> str | None:
        if tag is None:
            return guess
        found = _look_up(tag, scalars, folders)
        if found is None:
            warnings.append(f"this run has no scalar '{tag}'")
        return found

    free = [tag for tag in scalars if tag not in chosen]
    validation = pick(chosen.eval_loss, HELD_OUT, _best_loss(loss_tags(free, held_out=True), None))
    training = pick(chosen.train_loss, TRAINING, _best_loss(loss_tags(free, held_out=False), validation))
    return Roles(training, validation, pick(chosen.learning_rate, TRAINING, _learning_rate(free)))


def loss_tags(tags: Collection[str], *, held_out: bool) -> list[str]:
    """The tags that may be the whole loss on the training data, or on held-out data."""
    losses = [t for t in tags if _LOSS & set(words(t)) and bool(HELD_OUT & set(words(t))) == held_out]
    if whole := [tag for tag in losses if not _qualifiers(tag)]:
        return whole
    # "train/ctc_loss" is the loss if it stands alone; beside "train/kl_loss" it is only a term.
    named = [tag for tag in losses if not {"scale", "scaler", "weight"} & _qualifiers(tag)]
    return named if len({frozenset(_qualifiers(tag)) for tag in named}) == 1 else []


def _qualifiers(tag: str) -> set[str]:
    return set(words(tag)) - _LOSS - _FILLER - TRAINING - HELD_OUT


def _best_loss(candidates: list[str], partner: str | None) -> str | None:
    def rank(tag: str) -> tuple[bool, bool, bool, bool, int, str]:
        parts = set(words(tag))
        # Hugging Face logs one average over the whole run under this name.
        run_average = tag == "train/train_loss"
        twin = partner is not None and parts - TRAINING == set(words(partner)) - HELD_OUT
        names_split = bool(parts & (TRAINING | VALIDATION))
        return run_average, not twin, not names_split, bool(parts & _PER_BATCH), len(words(tag)), tag

    return min(candidates, key=rank, default=None)


def _learning_rate(tags: list[str]) -> str | None:
    def is_rate(tag: str) -> bool:
        parts = words(tag)
        return ("lr" in parts or "learningrate" in "".join(parts)) and not _NOT_A_RATE & set(parts)

    return min(filter(is_rate, tags), key=lambda tag: (len(words(tag)), tag), default=None)


def _look_up(tag: str, tags: Collection[str], folders: set[str]) -> str | None:
    """Find ``tag``, also under the prefix that it got from a train/ or validation/ folder."""
    return next((t for t in (tag, *(f"{folder}/{tag}" for folder in sorted(folders))) if t in tags), None)
