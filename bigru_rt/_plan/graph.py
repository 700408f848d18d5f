"""Nodes, and the plan that they form. `ops` says what each operation computes."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .deferred import Deferred
from .definitions import DEFINITIONS, UNDEFINED_OPERATION, Definition, Kind
from .sizes import Shape


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One float32 tensor of one row. Ids and masks are float32 too, which is exact below 2**24."""

    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    attrs: dict[str, Any] = field(default_factory=dict)
    loops: frozenset[int] = field(init=False, default=frozenset())  # the depths of the loops that it is in

    def __post_init__(self) -> None:
        loops = frozenset[int]().union(*(x.loops for x in self.inputs))
        if self.op == "position":
            loops |= {self["depth"]}
        elif self.op == "scan":
            loops -= {self.inputs[0]["depth"]}
        if loops:
            object.__setattr__(self, "loops", loops)

    def __getitem__(self, name: str) -> Any:
        value = self.attrs[name]
        return value.array() if isinstance(value, Deferred) else value

    def __repr__(self) -> str:
        return f"{self.attrs.get('fn', self.op)}{list(self.shape)}"

    @property
    def definition(self) -> Definition:
        return DEFINITIONS.get(self.op, UNDEFINED_OPERATION)

    @property
    def kind(self) -> Kind:
        return self.definition.kind

    @property
    def weights(self) -> list[Node]:
        """The operands that backends need as constants."""
        return [self.inputs[k] for k in self.definition.weights if k < len(self.inputs)]

    @property
    def reads(self) -> Sequence[Node]:
        """What must be computed before it: its inputs, or for a scan what its body takes from outside."""
        return self._loop_nodes[0] if self.op == "scan" else self.inputs

    @cached_property
    def _loop_nodes(self) -> tuple[list[Node], list[Node]]:
        depth = self.inputs[0]["depth"]
        nodes = ordered(self.inputs, through=lambda node: node.reads if depth in node.loops else ())
        return [x for x in nodes if depth not in x.loops], [x for x in nodes if depth in x.loops]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)


def body_of(scan: Node) -> list[Node]:
    """The nodes that run on each turn, in order. The scan of an inner loop stands for its own body."""
    return scan._loop_nodes[1]


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.op == "scan":
            yield from with_bodies(body_of(node))
        yield node


def ordered(
    roots: Iterable[Node],
    known: Container[Node] = (),
    through: Callable[[Node], Sequence[Node]] = lambda node: node.inputs,
) -> list[Node]:
    """All that the roots need, inputs first, earlier roots first, stopping short of `known` nodes."""
    done: dict[Node, None] = {}
    for root in roots:
        stack = [root]
        while stack:
            node = stack[-1]
            waiting = [x for x in through(node) if x not in done and x not in known]
            if waiting and node not in known:
                stack.extend(reversed(waiting))
                continue
            stack.pop()
            if node not in known:
                done[node] = None
    return list(done)


@dataclass(frozen=True)
class Step:
    """One decoder step: from the token and the slots to the scores and the slots' next values."""

    guards: tuple[Node, ...]
    updates: tuple[Node, ...]  # one for each slot, of its shape; all are read before any is written
    scores: Node  # [vocab]: what the model's step returns
    logits: Node  # [vocab]: what the sampler reads; often the same node
    attention: Node | None = None  # [length]: the weights that users can ask for

    @property
    def ranking(self) -> Node:
        """The logits up to a constant. It will do for sampling unless there is a repetition penalty."""
        is_log_softmax = self.logits.op == "softmax" and self.logits["log"]
        return self.logits.inputs[0] if is_log_softmax else self.logits

    @property
    def roots(self) -> list[Node]:
        watched = [] if self.attention is None else [self.attention]
        return [*self.guards, *self.updates, self.scores, self.logits, *watched]

    def mapped(self, new: Callable[[Node], Node]) -> Step:
        guards = tuple(g for g in map(new, self.guards) if g.op == "guard")
        attention = None if self.attention is None else new(self.attention)
        return Step(guards, tuple(map(new, self.updates)), new(self.scores), new(self.logits), attention)


@dataclass(frozen=True)
class Plan:
    """A forward pass (`step` is None), or a decoder.

    A node that depends on neither the token nor a slot runs once, at the start, even if only a step
    reads it. A decoder's `outputs` are its slots' initial values; where it has a `first` step, that step
    reads no slot and fills them all, and `outputs` is empty.
    """

    inputs: tuple[Node, ...]
    input_symbols: int  # symbols below this come with the batch; `bind` nodes set the others, in order
    effects: tuple[Node, ...]  # the start's `guard` and `bind` nodes, in the order that they must run
    outputs: tuple[Node, ...]
    slots: tuple[Node, ...] = ()
    step: Step | None = None
    first: Step | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.first, self.step) if step is not None]

    @property
    def symbols(self) -> int:
        return self.input_symbols + sum(node.op == "bind" for node in self.effects)

    @cached_property
    def nodes(self) -> list[Node]:
        in_steps = (root for step in self.steps for root in step.roots)
        return ordered([*self.inputs, *self.effects, *self.outputs, *self.slots, *in_steps])

    @cached_property
    def varying(self) -> set[Node]:
        """The nodes that change from step to step."""
        found: set[Node] = set()
        for node in self.nodes:
            if node.kind is Kind.STEP_INPUT or any(x in found for x in node.inputs):
                found.add(node)
        return found

    @cached_property
    def start_nodes(self) -> list[Node]:
        """The nodes that run once, in an order that binds each symbol before it is used."""
        return [node for node in self.nodes if node not in self.varying and not node.loops]

    @cached_property
    def kept(self) -> list[Node]:
        """The start's nodes that the steps read."""
        read = [x for node in self.nodes if node in self.varying and not node.loops for x in node.reads]
        read += [root for step in self.steps for root in step.roots]
        return [node for node in dict.fromkeys(read) if node not in self.varying]

    def step_nodes(self, roots: Iterable[Node]) -> list[Node]:
        """What a step must run to get these roots. Put its guards first."""
        return ordered(roots, set(self.start_nodes), lambda node: node.reads)

    def mapped(self, new: Callable[[Node], Node]) -> Plan:
        """The plan with each root replaced. A guard that became something else always holds."""
        return replace(
            self,
            effects=tuple(e for e in dict.fromkeys(map(new, self.effects)) if e.kind is Kind.EFFECT),
            outputs=tuple(map(new, self.outputs)),
            step=self.step and self.step.mapped(new),
            first=self.first and self.first.mapped(new),
        )
