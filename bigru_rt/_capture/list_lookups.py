"""`items[key]`, for a plain list of integers and a key from a tensor, as in Viterbi's walk back.

A list asks its key only for a plain index. So for that one instruction, the item at this index is replaced by
an equal number that was looked up in a tensor, and so follows the key.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from . import bytecode
from .exactness import FLOAT32_EXACT

_LONGEST_LIST = 512


def _after_instruction(frame: FrameType, action: Callable[[], None]) -> None:
    outer, own, by_opcode = sys.gettrace(), frame.f_trace, frame.f_trace_opcodes

    def once(*_: Any) -> Any:
        action()
        frame.f_trace, frame.f_trace_opcodes = own, by_opcode
        sys.settrace(outer)
        return own

    frame.f_trace, frame.f_trace_opcodes = once, True
    sys.settrace(lambda *_: None)


def _stand_in(frame: FrameType, items: list[Any], index: int, item: Any) -> None:
    _after_instruction(frame, functools.partial(items.__setitem__, index, items[index]))
    items[index] = item


@functools.cache
def _lasts_one_instruction() -> bool:
    """Python's versions differ in when tracing takes hold of a frame that is running."""
    items, outer = [False], sys.gettrace()

    class Key:
        def __index__(self) -> int:
            _stand_in(sys._getframe(1), items, 0, True)
            return 0

    seen = items[Key()], items[0]
    sys.settrace(outer)
    return seen == (True, False)


def follow(frame: FrameType, key: Any) -> bool:
    """Makes the frame's `items[key]` follow the key, if that is what it is working out."""
    items = bytecode.subscripted(frame, key)
    if type(items) is not list or not -len(items) <= key.value < len(items) <= _LONGEST_LIST:
        return False
    numbers = (item.value if type(item) is type(key) else item for item in (*items, key))
    if not all(type(x) is int and abs(x) < FLOAT32_EXACT for x in numbers) or not _lasts_one_instruction():
        return False
    _stand_in(frame, items, key.value, torch.tensor(items)[key].item())
    return True
