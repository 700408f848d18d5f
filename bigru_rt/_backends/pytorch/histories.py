"""How a row's history grows, as in `csrc/session/history.cpp`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..interface import RECENT_TOKENS, SEEN, Finish, History

_COUNTS_BETWEEN_MERGES = 1024


def counted(tokens: Sequence[int] | np.ndarray, field: str) -> np.ndarray:
    seen = np.zeros(len(tokens), SEEN)
    seen["token"], seen[field] = tokens, 1
    return seen


def _with_counts(counts: np.ndarray, more: np.ndarray) -> np.ndarray:
    both = np.frombuffer(counts.tobytes() + more.tobytes(), SEEN)  # much quicker than joining records
    if len(both) // _COUNTS_BETWEEN_MERGES == len(counts) // _COUNTS_BETWEEN_MERGES:
        return both
    tokens, which = np.unique(both["token"], return_inverse=True)
    totals = np.zeros(len(tokens), SEEN)
    totals["token"] = tokens
    for field in ("in_prompt", "in_output"):
        totals[field] = np.bincount(which, both[field])
    return totals


def _grown(history: History, tokens: np.ndarray, size_before: int, keep_tokens: bool) -> History:
    """`size_before` is the number of tokens that it had before the last addition."""
    is_whole = history.is_whole and (keep_tokens or history.rule_needs_all or size_before <= RECENT_TOKENS)
    all_known = np.concatenate([history.tokens, tokens])
    if not is_whole and not keep_tokens:
        all_known = all_known[-max(RECENT_TOKENS, history.unfed) :]
    return history._replace(tokens=all_known, is_whole=is_whole)


def after_prompt(history: History, tokens: np.ndarray, bos_id: int | None, keep_tokens: bool) -> History:
    if not len(tokens):
        return history
    opens_with_bos = not len(history.tokens) and tokens[0] == bos_id
    history = history._replace(
        unfed=history.unfed + len(tokens),
        counts=_with_counts(history.counts, counted(tokens[int(opens_with_bos) :], "in_prompt")),
        prompted_at=history.position,
        finish=Finish.RUNNING.value,
    )
    return _grown(history, tokens, len(history.tokens), keep_tokens)


def after_output(history: History, tokens: list[int], finish: int, keep_tokens: bool) -> History:
    if not tokens:
        return history
    history = history._replace(
        unfed=1,
        counts=_with_counts(history.counts, counted(tokens, "in_output")),
        position=history.position + len(tokens),
        finish=finish if finish in (Finish.EOS, Finish.STOP) else Finish.RUNNING.value,
    )
    return _grown(history, np.array(tokens, np.int64), len(history.tokens) + len(tokens) - 1, keep_tokens)
