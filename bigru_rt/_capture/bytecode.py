"""What the running code is about to do with a value, read from its bytecode.

Each answer only widens what is followed. Where the bytecode is not understood, the value is guarded.
"""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType, FrameType
from typing import Any

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_OUTPUT = {"print", "write", "debug", "info", "warning", "warn"}


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=1024)
def callees(code: CodeType) -> dict[int, tuple[str, ...]]:
    """For the global `a` of each call `a.b.c(...)`, by its offset: the attributes `b` and `c`."""
    instructions, found = _instructions(code), {}
    for index, first in enumerate(instructions):
        if first.opname != "LOAD_GLOBAL":
            continue
        following = itertools.islice(instructions, index + 1, None)
        attributes = list(itertools.takewhile(lambda each: each.opname in _ATTRIBUTES, following))
        after = instructions[index + len(attributes) + 1]
        # A call takes a NULL or a `self` beside its callee, and each Python version marks that in its way.
        marks = ("NULL" in each.argrepr or each.opname == "LOAD_METHOD" for each in (first, *attributes))
        if any(marks) or (after.opname == "PUSH_NULL" and _same_start(after, first)):
            found[first.offset] = tuple(each.argval for each in attributes)
    return found


def _same_start(a: dis.Instruction, b: dis.Instruction) -> bool:
    if a.positions is None or b.positions is None or a.positions.col_offset is None:
        return False
    return (a.positions.lineno, a.positions.col_offset) == (b.positions.lineno, b.positions.col_offset)


@functools.lru_cache(maxsize=1024)
def _output_calls(code: CodeType) -> list[range]:
    instructions, spans = _instructions(code), []
    for index, name in enumerate(instructions):
        if name.opname in ("LOAD_GLOBAL", *_ATTRIBUTES) and name.argval in _OUTPUT:
            calls = (each for each in instructions[index:] if each.opname.startswith("CALL"))
            call = next((each for each in calls if _same_start(each, name)), name)
            spans.append(range(name.offset, call.offset + 1))
    return spans


@functools.lru_cache(maxsize=1024)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def position(frame: FrameType) -> tuple[int | None, ...]:
    """Where the running expression stands in the source. Its offset may change as Python warms up."""
    return _positions(frame.f_code)[frame.f_lasti // 2]


def is_printing(frame: FrameType) -> bool:
    """Whether the frame is within a call that prints or logs its arguments."""
    return any(frame.f_lasti in span for span in _output_calls(frame.f_code))


def _so_far(frame: FrameType) -> list[dis.Instruction]:
    """The instructions up to the running one."""
    return [each for each in _instructions(frame.f_code) if each.offset <= frame.f_lasti]


def _loaded(frame: FrameType, before: list[dis.Instruction]) -> Any:
    """The value that the last instructions pushed, which are taken off the list."""
    last = before.pop()
    if last.is_jump_target and last.opname == "LOAD_ATTR":
        raise LookupError
    if last.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return last.argval
    if last.opname == "LOAD_GLOBAL":
        return dict.__getitem__(frame.f_globals, last.argval)
    if last.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        if isinstance(last.argval, str):
            return frame.f_locals[last.argval]
        before.append(last._replace(argval=last.argval[0]))  # from Python 3.13, one instruction may push two
        return frame.f_locals[last.argval[1]]
    if last.opname == "LOAD_ATTR":
        return getattr(_loaded(frame, before), last.argval)
    if last.opname == "BUILD_SET" and last.argval and not last.is_jump_target:
        return [_loaded(frame, before) for _ in range(last.argval)]
    if last.opname == "BINARY_SUBSCR":
        items, index = _operands(frame, before, last)
        if type(items) is list and type(index) is int:
            return items[index]
    raise LookupError


def _operands(frame: FrameType, before: list[dis.Instruction], taker: dis.Instruction) -> tuple[Any, Any]:
    """The two values that an instruction takes, unless a jump may have brought others."""
    earlier = list(before)
    second, first = _loaded(frame, before), _loaded(frame, before)
    if any(each.is_jump_target for each in (*earlier[len(before) + 1 :], taker)):
        raise LookupError
    return first, second


def subscripted(frame: FrameType, key: object) -> Any:
    """The container, if the frame is working out `container[key]`; or else None."""
    before = _so_far(frame)
    subscript = before.pop()
    if subscript.opname != "BINARY_SUBSCR":
        return None
    try:
        container, found = _operands(frame, before, subscript)
    except LookupError:
        return None
    return container if found is key else None


def searched(frame: FrameType) -> Any:
    """The container, if the frame is working out `x in container`; or else None."""
    before = _so_far(frame)
    test = before.pop()
    if test.opname != "CONTAINS_OP" or test.is_jump_target:
        return None
    try:
        return _loaded(frame, before)
    except LookupError:
        return None


def _last_two(frame: FrameType) -> list[str]:
    return [each.opname for each in _so_far(frame)[-2:]]


def is_unpacking(frame: FrameType) -> bool:
    """Whether the frame is working out `*items`, which asks for a length only to reserve room."""
    return _last_two(frame)[-1] in ("LIST_EXTEND", "UNPACK_EX")


def is_slicing(frame: FrameType) -> bool:
    """Whether the frame is working out `items[a:b]`."""
    names = _last_two(frame)
    return names[-1] == "BINARY_SLICE" or names == ["BUILD_SLICE", "BINARY_SUBSCR"]
