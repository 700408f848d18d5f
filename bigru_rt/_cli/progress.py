"""A progress bar, for long work only, and only on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from .sources import Source

DELAY_SECONDS = 1.0


class Progress:
    def __init__(self, sources: Sequence[Source]) -> None:
        sizes = [source.size for source in sources if source.size is not None]
        self._total = sum(sizes) if len(sizes) == len(sources) else None
        self._is_wanted = sys.stderr.isatty() and not any(source.is_interactive for source in sources)
        self._due = time.monotonic() + DELAY_SECONDS
        self._done = 0.0
        self._bar: Any = None

    def advance(self, position: float, rows: int) -> None:
        """The input has been answered up to `position`, which makes `rows` in all."""
        self._done = min(position, self._total) if self._total else rows
        label = f"{rows:,} rows"
        if self._bar is None and self._is_wanted and time.monotonic() >= self._due:
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left" if self._total else "{desc}"
            self._bar = tqdm(
                desc=label, total=self._total, initial=self._done, bar_format=layout, leave=False
            )
        if self._bar is not None:
            self._bar.set_description_str(label, refresh=False)
            self._bar.update(self._done - self._bar.n)
            self._bar.refresh()

    def make_room(self) -> None:
        """For results that go to the same terminal."""
        if self._bar is not None and sys.stdout.isatty():
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
