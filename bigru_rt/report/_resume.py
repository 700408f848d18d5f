"""Join a run's sessions into one history, without what a restart abandoned.

TensorBoard drops every point past the restart step, which ruins tags that count epochs or samples.
Here one tag, the *lead* (the training loss), says where training resumed. Tags on its counter
follow it, and every other tag is judged by its own steps.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ._series import Point, Series, Session, has_timeline, interval
from ._tags import loss_tags


@dataclass
class _Track:
    """A tag's history so far, and the folder and start time of the session that last added to it."""

    points: Series
    folder: str
    since: float


def join_sessions(sessions: list[Session], warnings: list[str]) -> dict[str, Series]:
    counts = Counter(tag for session in sessions for tag, _ in session.points)
    if not counts:
        return {}
    lead = max(loss_tags(counts, held_out=False) or counts, key=counts.__getitem__)
    tracks: dict[str, _Track] = {}
    for session in (piece for whole in sessions for piece in _split_at_rollbacks(whole)):
        logged: dict[str, Series] = defaultdict(list)
        for tag, point in session.points:
            logged[tag].append(point)
        _add_session(tracks, dict(logged), session, lead)

    scalars = {tag: track.points for tag, track in sorted(tracks.items()) if track.points}
    if dropped := counts - Counter({tag: len(series) for tag, series in scalars.items()}):
        listing = ", ".join(f"{count} of {tag}" for tag, count in dropped.most_common(4))
        more = ", ..." if len(dropped) > 4 else ""
        warnings.append(f"the run was resumed: dropped {dropped.total()} abandoned points ({listing}{more})")
    return scalars


def _split_at_rollbacks(session: Session) -> Iterator[Session]:
    """Cut where a tag returns to the middle of its steps: a checkpoint reloaded without a new file."""
    piece = Session([], session.purge_step, session.folder)
    seen: dict[str, set[int]] = defaultdict(set)
    previous: dict[str, int] = {}
    for tag, point in session.points:
        if (
            point.step < previous.get(tag, point.step)
            and point.step in seen[tag]
            and point.step > min(seen[tag])
        ):
            yield piece
            piece, seen, previous = Session([], None, session.folder), defaultdict(set), {}
        piece.points.append((tag, point))
        seen[tag].add(point.step)
        previous[tag] = point.step
    yield piece


def _add_session(tracks: dict[str, _Track], logged: dict[str, Series], session: Session, lead: str) -> None:
    logged = {tag: _in_step_order(series) for tag, series in logged.items()}
    restart = _Restart.find(tracks.get(lead), logged.get(lead, []), session)
    for tag in tracks.keys() | logged.keys():
        new = logged.get(tag, [])
        track = tracks.setdefault(tag, _Track([], session.folder, 0.0))
        old = track.points
        if not old or not has_timeline(old) or (new and not has_timeline(new)):
            track.points = old + new
        elif new and _side_by_side(old, new):
            track.points = _by_step(old + new)
        elif restart is not None:
            track.points = restart.join(track, new)
        elif len(new) == 1 and lead in tracks and tracks[lead].folder == session.folder:
            track.points = _by_step(old + new)  # one more evaluation, with no training
        elif new:
            track.points = _overwrite(old, new)
        if new:
            track.folder, track.since = session.folder, new[0].wall_time


@dataclass
class _Restart:
    step: int
    wall_time: float
    folder: str
    lead_before: Series

    @classmethod
    def find(cls, lead: _Track | None, new: Series, session: Session) -> "_Restart | None":
        if lead is None or not lead.points or lead.folder != session.folder or not has_timeline(lead.points):
            return None
        step = session.purge_step
        if not new:
            return None if step is None else cls(step, math.inf, session.folder, lead.points)
        if _side_by_side(lead.points, new):
            return None
        first = new[0].step
        # An announced step far below the lead's first is on another counter, such as epochs.
        if step is None or not min(first / 2, first - 2 * interval(lead.points)) <= step <= first:
            step = first
        return cls(step, new[0].wall_time, session.folder, lead.points)

    def join(self, track: _Track, new: Series) -> Series:
        old = track.points
        if self._shares_counter(old):
            again = {point.step for point in new}
            return _by_step([p for p in old if p.step not in again and not self._abandons(p, track)] + new)
        if not new:
            return old
        if new[0].step <= old[0].step and self.step > self.lead_before[0].step:
            # Training went on, yet this counter starts again: it belongs to the process.
            return [point for point in old if point.wall_time < self._abandoned_since] + new
        return _overwrite(old, new)

    @cached_property
    def _abandoned_since(self) -> float:
        """When the lead wrote its first abandoned point."""
        return next((point.wall_time for point in self.lead_before if point.step >= self.step), math.inf)

    def _shares_counter(self, series: Series) -> bool:
        """Tags on one counter stop within a logging interval or two of each other."""
        ahead = series[-1].step - self.lead_before[-1].step
        return -2 * interval(series) <= ahead <= interval(self.lead_before)

    def _abandons(self, point: Point, track: _Track) -> bool:
        # A checkpoint's own evaluation may carry the number of the step that comes next.
        if point.step < self.step or (point.step == self.step and point.wall_time < self._abandoned_since):
            return False
        # Another folder has its own writer, which may already be logging the resumed run.
        return track.folder == self.folder or (
            track.since <= self.lead_before[-1].wall_time and point.wall_time < self.wall_time
        )


def _overwrite(old: Series, new: Series) -> Series:
    return [point for point in old if point.step < new[0].step] + new


def _side_by_side(old: Series, new: Series) -> bool:
    """Two processes that log the same steps at the same time, as the ranks of one job do."""
    return new[0].step <= old[0].step and new[0].wall_time < old[-1].wall_time


def _in_step_order(series: Series) -> Series:
    """Put late arrivals in their place, but leave a counter that starts again as it was written."""
    return _by_step(series) if len({point.step for point in series}) == len(series) else series


def _by_step(series: Series) -> Series:
    return sorted(series, key=lambda point: point.step)
