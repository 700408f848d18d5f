"""Find the event files under a folder and group them into runs."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ._config import HPARAMS_TAG, merge_configs
from ._events import EventFile, read_file
from ._resume import join_sessions
from ._series import Run, Session
from ._tags import HELD_OUT, TRAINING

_NOT_LOGS = {".git", "node_modules", "site-packages", "__pycache__"}
_NOT_EVENTS = (".profile-empty", ".sagemaker-uploaded", ".sagemaker-uploading")
_TIMESTAMP = re.compile(r"\d{9,}\.\d+")

_Folders = dict[Path, list[EventFile]]


@dataclass
class _Part:
    """A folder's place in a run: the run's own folder, and how the folder's tags are named there."""

    home: Path
    rename: Callable[[str], str] = str


def find_runs(root: Path) -> tuple[list[Run], list[str]]:
    """The runs, newest first, and warnings about the search."""
    if not root.exists():
        raise FileNotFoundError(f"the directory {root} does not exist")
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is a file; give the directory that holds the logs")
    warnings: list[str] = []
    folders = _read_folders(root, warnings)
    if not folders:
        problem = f"no TensorBoard logs (events.out.tfevents.*) in {root} or below it"
        raise FileNotFoundError("; ".join([problem, *warnings]))

    members: dict[Path, list[tuple[EventFile, _Part]]] = defaultdict(list)
    for folder, files in folders.items():
        part = _place(folder, folders)
        members[part.home] += [(file, part) for file in files]
    # Copies and clones lose modification times, so those only break ties.
    homes = sorted(members, key=lambda home: max((f.last_event, f.modified) for f, _ in members[home]))
    return [_assemble(root, home, members[home]) for home in reversed(homes)], warnings


def _read_folders(root: Path, warnings: list[str]) -> _Folders:
    def unreadable(error: OSError) -> None:
        warnings.append(f"{error.filename} cannot be searched ({error.strerror})")

    folders: _Folders = {}
    seen = set()
    tops = [root]
    # Links wait their turn, so that "latest -> run7" is reported once and as run7.
    for top in tops:
        for name, children, names in os.walk(top, onerror=unreadable):
            folder = Path(name)
            if (real := folder.resolve()) in seen or (folder != root and real in root.resolve().parents):
                children.clear()
                continue
            seen.add(real)
            children[:] = sorted(set(children) - _NOT_LOGS)
            tops += [folder / child for child in children if os.path.islink(folder / child)]
            if logs := sorted(n for n in names if ".tfevents" in n and not n.endswith(_NOT_EVENTS)):
                folders[folder] = [read_file(folder / log) for log in logs]
    return folders


def _place(folder: Path, folders: _Folders) -> _Part:
    if curve := _add_scalars_curve(folder, folders):
        owner, name = curve
        part = _place(owner, folders)
        return _Part(part.home, lambda _: part.rename(name))
    if _is_hparams_note(folder, folders):
        return _place(folder.parent, folders)

    def prefixed(tag: str) -> str:
        return tag if tag.startswith(f"{folder.name}/") else f"{folder.name}/{tag}"

    if folder.name.lower() in TRAINING | HELD_OUT | {"metrics"}:
        siblings = {other.name.lower() for other in folders if other.parent == folder.parent}
        if folder.parent in folders or (siblings & TRAINING and siblings & HELD_OUT):
            return _Part(folder.parent, prefixed)
    # Keras's validation folder on its own: its "epoch_loss" is still no training loss.
    return _Part(folder, prefixed) if folder.name == "validation" else _Part(folder)


def _add_scalars_curve(folder: Path, folders: _Folders) -> tuple[Path, str] | None:
    """``add_scalars("loss", {"val": x})`` logs "loss" in loss_val/ (tensorboardX: loss/val/)."""
    owner = next((parent for parent in folder.parents if parent in folders), None)
    if owner is None:
        return None
    tags = {tag for file in folders[folder] for session in file.sessions for tag, _ in session.points}
    if len(tags) != 1:
        return None
    (tag,) = tags
    relative = folder.relative_to(owner).as_posix()
    if relative.startswith((tag.replace("/", "_") + "_", tag + "/")):
        return owner, f"{tag}/{relative[len(tag) + 1 :]}"
    return None


def _is_hparams_note(folder: Path, folders: _Folders) -> bool:
    """``add_hparams`` writes to a sub-folder named for the time. Several of them are a sweep."""
    if folder.parent not in folders or not any(HPARAMS_TAG in file.configs for file in folders[folder]):
        return False
    return [f for f in folders if f.parent == folder.parent and _TIMESTAMP.fullmatch(f.name)] == [folder]


def _assemble(root: Path, home: Path, members: list[tuple[EventFile, _Part]]) -> Run:
    members = sorted(members, key=lambda member: (member[0].first_event, member[0].path.name))
    names = [file.path.relative_to(root).as_posix() for file, _ in members]
    warnings = [f"{name}: {warning}" for name, (file, _) in zip(names, members) for warning in file.warnings]
    sessions = [
        Session([(part.rename(tag), point) for tag, point in s.points], s.purge_step, str(file.path.parent))
        for file, part in members
        for s in file.sessions
    ]
    return Run(
        name=root.name if home == root else home.relative_to(root).as_posix(),
        files=names,
        last_event=max(file.last_event for file, _ in members),
        scalars=join_sessions(sessions, warnings),
        config=merge_configs({tag: config for file, _ in members for tag, config in file.configs.items()}),
        warnings=warnings,
    )
