"""Moves a function's loops into functions of their own, so that each can be a native call.

The Python before and after a loop then stays as it is. This needs the function's source.
"""

from __future__ import annotations

import ast
import copy
import functools
import linecache
import os
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LOOPS = "_bigru_loops"  # the keyword argument by which an outlined function calls its loops
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DEFERRED = (*_FUNCTIONS, ast.ClassDef, ast.GeneratorExp)  # they read variables later
_TIES_TO_FUNCTION = (*_FUNCTIONS, ast.ClassDef, ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Delete)
_SEES_VARIABLES = {"locals", "vars", "eval", "exec", "dir"}
_Loop = ast.For | ast.While


class Loop(NamedTuple):
    code: types.CodeType  # takes the variables by name, and returns a dict of those that it assigns
    reads: tuple[str, ...]
    label: str
    inner: Outline | None


class Outline(NamedTuple):
    code: types.CodeType
    loops: list[Loop]


def _names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> set[str]:
    found = (each for node in nodes for each in ast.walk(node))
    return {each.id for each in found if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def _needed(statements: list[ast.stmt], assigned: set[str]) -> set[str]:
    """The names that may be read before they are assigned."""
    needed, assigned = set[str](), set(assigned)
    for statement in statements:
        if isinstance(statement, ast.For):
            needed |= _names([statement.iter]) - assigned
            needed |= _needed(statement.body, assigned | _names([statement.target], ast.Store))
            needed |= _needed(statement.orelse, assigned)
        elif isinstance(statement, (ast.While, ast.If)):
            needed |= _names([statement.test]) - assigned
            needed |= _needed(statement.body, assigned) | _needed(statement.orelse, assigned)
        elif isinstance(statement, ast.With):
            needed |= _names(statement.items) - assigned
            needed |= _needed(statement.body, assigned)
            assigned |= {
                x for s in statement.body if isinstance(s, ast.Assign) for x in _names([s], ast.Store)
            }
        elif isinstance(statement, ast.Assign):
            needed |= _names([statement], ast.Load) - assigned
            assigned |= _names(statement.targets, ast.Store)
        else:
            needed |= _names([statement]) - assigned
    return needed


def _blocks(statements: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """The lists of statements outside loops, and outside `try`, where a loop must keep its variables."""
    yield statements
    for statement in statements:
        if isinstance(statement, (ast.If, ast.With)):
            yield from _blocks(statement.body)
            yield from _blocks(getattr(statement, "orelse", []))


def _parsed(text: str, place: ast.AST) -> list[ast.stmt]:
    statements = ast.parse(text).body
    for node in (each for statement in statements for each in ast.walk(statement)):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = place.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return statements


def _taken(names: Iterable[str], source: str) -> str:
    return "".join(f"if {name!r} in {source}: {name} = {source}[{name!r}]\n" for name in names)


class _Outliner:
    """Adds the new functions beside the old one, where the compiler gives them the same surroundings."""

    def __init__(self, function: ast.FunctionDef, variables: set[str]) -> None:
        self.added: list[ast.FunctionDef] = []
        self._variables = variables
        self._captured = _names(x for s in function.body for x in ast.walk(s) if isinstance(x, _DEFERRED))

    def _add(self, function: ast.FunctionDef) -> str:
        function.name, function.decorator_list = f"_bigru_{len(self.added)}", []
        self.added.append(function)
        return function.name

    def _can_move(self, loop: _Loop) -> bool:
        is_tied = any(isinstance(node, _TIES_TO_FUNCTION) for node in ast.walk(loop))
        own = _names(node for node in ast.walk(loop) if isinstance(node, ast.GeneratorExp))
        is_seen = _names([loop], ast.Store) & self._captured - own
        return not (is_tied or is_seen or loop.orelse or "super" in _names([loop]))

    def outlined(self, function: ast.FunctionDef, within: _Loop | None, later: set[str]) -> tuple | None:
        """An Outline, with names in the place of code. `later` are the variables that outlive the function.

        `within` is the function's one loop, if the loops to move are those inside it.
        """
        function, within = copy.deepcopy((function, within))
        loops: list[tuple] = []
        for block in list(_blocks((within or function).body)):
            for loop in [x for x in block if isinstance(x, _Loop) and self._can_move(x)]:
                inside = set(map(id, ast.walk(loop)))
                elsewhere = (x for x in ast.walk(function) if id(x) not in inside)
                read = later | _read_by(elsewhere) | (_needed([loop], set()) if within else set())
                results = sorted(_names([loop], ast.Store) & read & self._variables)
                call = (
                    f"_bigru_results = {LOOPS}[{len(loops)}](locals())\n{_taken(results, '_bigru_results')}"
                )
                block[block.index(loop) : block.index(loop) + 1] = _parsed(call, loop)
                loops.append(self._moved(loop, results))
        if not loops:
            return None
        function.args.kwonlyargs.append(ast.copy_location(ast.arg(LOOPS), function))
        function.args.kw_defaults.append(None)
        return self._add(function), loops

    def _moved(self, loop: _Loop, results: list[str]) -> tuple:
        reads = sorted(_needed([loop], set()) & self._variables)
        (function,) = _parsed("def loop(**_bigru_given): pass", loop)
        assert isinstance(function, ast.FunctionDef)
        ending = "_bigru_now, _bigru_results = locals(), {}\n"
        ending += "".join(f"if {x!r} in _bigru_now: _bigru_results[{x!r}] = {x}\n" for x in results)
        beginning = _parsed(_taken(reads, "_bigru_given"), loop)
        function.body = [*beginning, loop, *_parsed(f"{ending}return _bigru_results", loop)]
        inner = self.outlined(function, loop, set(results))
        return self._add(function), tuple(reads), loop.lineno, inner


def _read_by(nodes: Iterable[ast.AST]) -> set[str]:
    found = set()
    for node in nodes:
        if isinstance(node, ast.AugAssign):
            found |= _names([node.target])
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
    return found


def _codes(tree: ast.Module, filename: str) -> list[types.CodeType]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its author has seen them
        found = [compile(tree, filename, "exec", dont_inherit=True)]
    for code in found:
        found += [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return found


def _definition(tree: ast.Module, code: types.CodeType) -> tuple[list[ast.stmt], ast.FunctionDef] | None:
    for block in (x for node in ast.walk(tree) for _, x in ast.iter_fields(node) if isinstance(x, list)):
        for node in block:
            is_named = isinstance(node, ast.FunctionDef) and node.name == code.co_name
            if is_named and [*node.decorator_list, node][0].lineno == code.co_firstlineno:
                return block, node
    return None


@functools.lru_cache(maxsize=256)
def outline(code: types.CodeType, filename: str) -> Outline | None:
    """None where there is no loop to move, or where the source is missing or is no longer the code's."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
        found = _definition(tree, code)
        if found is None or code not in _codes(tree, filename):
            return None
    except SyntaxError:
        return None
    block, function = found
    declares = any(isinstance(node, (ast.Global, ast.Nonlocal)) for node in ast.walk(function))
    if declares or _names([function]) & _SEES_VARIABLES:
        return None
    outliner = _Outliner(function, {*code.co_varnames, *code.co_cellvars})
    named = outliner.outlined(function, None, set())
    if named is None:
        return None
    block[block.index(function) : block.index(function)] = outliner.added
    codes = {each.co_name: each for each in _codes(tree, filename)}

    def compiled(name: str) -> types.CodeType:
        return codes[name].replace(co_name=code.co_name, co_qualname=code.co_qualname)

    def resolved(name: str, loops: list[tuple]) -> Outline:
        place = f"the loop at {os.path.basename(filename)}"
        return Outline(
            compiled(name),
            [
                Loop(compiled(x), reads, f"{place}:{line}", inner and resolved(*inner))
                for x, reads, line, inner in loops
            ],
        )

    return resolved(*named)
