"""Records, verifies, and settles on the best plan that the model allows."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._backends.interface import Engine
from .._plan import ops
from .._plan.graph import Plan
from .._plan.optimise import optimise
from .._plan.sizes import Shape
from .._signature import Signature
from .branches import Branch, BranchSearch, Pair, untaken
from .cautions import cautions
from .foreign_start import LABEL, ForeignStart
from .generality import Recordings
from .own_loop import OwnLoop
from .probes import LONG, Probe, Prober, Row
from .settings import for_capture
from .trace import Stop, Trace, Unsupported, raised_at
from .user_model import BadStep, Decoder, ForwardPass, StartAndStep, UserModel
from .verify import Findings, verify, with_guards

MakeEngine = Callable[[Plan], Engine]
_RECORDED_STEPS = 7


class _Recorded(NamedTuple):
    pair: Pair
    number: int
    findings: Findings
    operations: list[tuple[str, Shape]]


@dataclass(frozen=True)
class Precedent:
    """How a model was recorded and what verification found, so that new weights need less work."""

    plans: tuple[_Recorded, ...]
    seed: int
    signature: Signature
    untaken: tuple[str, ...]  # why ordinary rows have no plan


@dataclass(frozen=True)
class Captured:
    signature: Signature
    plans: tuple[Plan, ...]  # simplified, but not optimised. A row takes the first whose guards it passes
    notes: tuple[str, ...]  # what was verified
    fallback_reasons: tuple[str, ...]  # why ordinary requests will not run natively in full
    precedent: Precedent | None = None
    cautions: tuple[str, ...] = ()  # how the results may differ from what the user expects

    @property
    def plan(self) -> Plan | None:
        """None if only the user's code will do."""
        return self.plans[0] if self.plans else None


def _accepts(model: UserModel, first: list[int], row: Row) -> bool:
    try:
        model.run(row, first)
    except Exception:
        return False
    return True


def _token_source(signature: Signature, seed: int) -> Callable[[int], list[int]]:
    """Ids that are unlike the special ones, on which a model may branch."""
    ids = [t for t in range(min(signature.vocabulary, 2**20)) if t not in signature.eos_ids] or [0]
    clear = [t for t in ids if t > 4 and t != signature.pad_id]
    generator = random.Random(seed)
    # The last tries keep to low ids, in case the model scores more tokens than it can read.
    pool = (clear if len(clear) >= _RECORDED_STEPS else ids)[: 16 if seed > 1 else None]

    def tokens(count: int) -> list[int]:
        if not signature.vocabulary:
            return []
        drawn = generator.sample(pool, count) if count <= len(pool) else generator.choices(pool, k=count)
        return drawn if signature.bos_id is None else [signature.bos_id, *drawn[1:]]

    return tokens


def _sizes_to_avoid(model: UserModel, row: Row) -> set[int]:
    sizes = {n for tensor in (*model.sandbox.weights, *row) for n in tensor.shape}
    return {n for tensor in model.sandbox.weights for n in tensor.shape} | {
        n // k for n in sizes for k in (2, 3)
    }


def _recorded(
    model: UserModel, signature: Signature, probes: Pair, seed: int, make: MakeEngine
) -> tuple[list[Plan], Signature]:
    """The plan, or two for a loop that may not stop; and the signature with any EOS that a loop stops at."""
    tokens = _token_source(signature, seed)(_RECORDED_STEPS)

    def agrees(plan: Plan, probe: Probe) -> bool:
        with contextlib.suppress(Unsupported):
            return bool(verify(model, make(optimise(plan)), [probe], lambda _: tokens[:1]).passed)
        return False

    def record(probe: Probe, stop: Stop | None) -> tuple[Plan, Trace]:
        return model.record(probe.row, signature, probe.sizes, tokens, stop)

    recordings = Recordings(record, lambda probe: model.run(probe.row, tokens[:1]), agrees, *probes)
    plans = [plan for plan, _ in recordings.general()]
    if isinstance(model, OwnLoop):
        signature = replace(signature, eos_ids=tuple(dict.fromkeys((*signature.eos_ids, *model.stops))))
    return plans, signature


def _lengths(findings: Findings) -> set[tuple[int, ...]]:
    return {probe.sizes for probe in findings.passed}


def _operations(plan: Plan) -> list[tuple[str, Shape]]:
    return [(node.op, node.shape) for node in plan.nodes if node.op not in ("const", "view")]


def _accepted(model: UserModel, plans: Sequence[Plan], precedent: Precedent) -> Captured:
    hosts = [f"{node['label']} has no native kernel" for x in plans for node in x.nodes if node.op == "host"]
    notes = _notes([each.findings for each in precedent.plans], model)
    reasons = dict.fromkeys([*hosts, *precedent.untaken])
    return Captured(precedent.signature, tuple(plans), tuple(notes), tuple(reasons), precedent)


class _Attempts:
    def __init__(self, rows: Sequence[Row], model: UserModel, signature: Signature, make: MakeEngine) -> None:
        first = [signature.bos_id or 0] * bool(signature.vocabulary)
        self.prober = Prober(rows, functools.partial(_accepts, model, first))
        self.signature = replace(
            signature, inputs=self.prober.specs(model.names(len(rows[0])), model.batch_axes)
        )
        self.failure: str | None = None
        self._make, self._avoid = make, _sizes_to_avoid(model, rows[0])
        self._rows, self._search = rows, BranchSearch(self.prober, self._avoid)

    def narrow(self, model: UserModel) -> bool:
        """Gives up the axes that vary beyond one of each input. Returns whether there were any."""
        had_further = self.prober.narrow()
        names = [spec.name for spec in self.signature.inputs]
        self.signature = replace(self.signature, inputs=self.prober.specs(names, model.batch_axes))
        return had_further

    def _attempt(self, model: UserModel, probe: Probe, seed: int) -> Captured:
        signature, form = self.signature, model.result_form(self._rows[0])

        def record(pair: Pair, probes: list[Probe]) -> list[Branch]:
            nonlocal signature
            if model.result_form(pair[0].row) != form:
                raise Unsupported("more than the tensors of its result depends on the input")
            plans, signature = _recorded(model, signature, pair, seed, self._make)
            branches = []
            for number, plan in enumerate(plans):
                findings = verify(model, self._make(optimise(plan)), probes, _token_source(signature, seed))
                branches.append(
                    Branch(with_guards(plan, findings.excluded), pair, number, findings, self._make)
                )
            return branches

        probes = self.prober.for_verifying(LONG)
        first = record((probe, self.prober.unlike(probe, self._avoid)), probes)
        tripped, lengths = untaken(first), {sizes for each in first for sizes in _lengths(each.findings)}
        if not lengths or (len(lengths) == 1 and any(p.sizes not in lengths for p, _ in tripped)):
            raise Unsupported(tripped[0][1] if tripped else "the model accepts no probe")
        branches = self._search.complete(model, first, probes, record)
        reasons = dict.fromkeys(reason for each, reason in untaken(branches) if each.is_ordinary)

        def example_rows(branch: Branch) -> int:
            taken = sum(any(p.row is row for row in self._rows) for p in branch.findings.passed)
            return taken if len(_lengths(branch.findings)) > 1 else 0

        branches.sort(key=example_rows, reverse=True)  # the first plan is the quickest to reach
        recorded = tuple(_Recorded(x.pair, x.number, x.findings, _operations(x.plan)) for x in branches)
        return _accepted(model, [x.plan for x in branches], Precedent(recorded, seed, signature, (*reasons,)))

    def best(self, model: UserModel) -> Captured | None:
        """The first plans that take every probe; or else those that take the example, and the most."""
        found: list[tuple[tuple[bool, int], Captured]] = []
        for seed, probe in enumerate(self.prober.for_recording(self._avoid)):
            try:
                captured = self._attempt(model, probe, seed)
            except MemoryError:
                raise
            except Exception as error:
                raised = f"recording it raised {error!r}{raised_at(error)}"
                self.failure = self.failure or (str(error) if isinstance(error, Unsupported) else raised)
                continue
            assert captured.precedent is not None
            if not captured.precedent.untaken:
                return captured
            passed = [p for each in captured.precedent.plans for p in each.findings.passed]
            found.append(((any(p.sizes == self.prober.example_sizes for p in passed), len(passed)), captured))
        return max(found, key=lambda pair: pair[0])[1] if found else None


def _again(model: UserModel, precedent: Precedent, make: MakeEngine) -> Captured | None:
    """The model with new weights, if each plan records as it did before and still agrees on one row."""
    plans, tokens = [], _token_source(precedent.signature, precedent.seed)
    for pair, number, findings, operations in precedent.plans:
        try:
            plan = _recorded(model, precedent.signature, pair, precedent.seed, make)[0][number]
            plans.append(plan := with_guards(plan, findings.excluded))
            if _operations(plan) != operations:
                return None
            engine = make(optimise(plan))
            if not verify(model, engine, findings.passed[:1], lambda _: tokens(_RECORDED_STEPS)).passed:
                return None
        except Exception:  # the full search will meet it again, and report it
            return None
    return _accepted(model, plans, precedent)


def _notes(findings: Sequence[Findings], model: UserModel) -> list[str]:
    passed = {id(probe): probe for each in findings for probe in each.passed}.values()
    lengths, steps = sorted({n for probe in passed for n in probe.sizes}), max(x.steps for x in findings)
    text = f"Verified against the model on {len(passed)} rows"
    text += f", at lengths {', '.join(map(str, lengths))}" if lengths else ""
    text += f", and over {steps} steps" if steps else ""
    notes = [f"{text} (largest relative error {max(x.error for x in findings):.0e})."]
    if isinstance(model, OwnLoop):
        first = f"token {model.bos_id}" if model.first_token_is_fed else "its inputs, whatever token is fed"
        notes.append(f"The step was found in the model's own loop, which begins with {first}.")
        if model.cut.samples:
            notes.append("The loop samples. generate(temperature=1) draws as it does; the default is greedy.")
    return notes


def _described(model: UserModel, row: Row, signature: Signature) -> Signature:
    try:
        if isinstance(model, ForwardPass):
            return replace(signature, outputs=model.output_specs(row))
        assert isinstance(model, Decoder)
        vocabulary = len(model.run(row, [model.bos_id or 0])[0])
    except (BadStep, MemoryError):
        raise
    except Exception as error:
        raise ValueError(
            f"the model fails on the first row of `example`: {type(error).__name__}: {error}"
        ) from error
    for token in signature.eos_ids:
        if token >= vocabulary:
            raise ValueError(f"eos_id {token} is outside the vocabulary of {vocabulary}")
    stops = model.stops if isinstance(model, OwnLoop) else ()
    eos_ids = tuple(dict.fromkeys((*signature.eos_ids, *stops)))
    return replace(signature, vocabulary=vocabulary, bos_id=model.bos_id, eos_ids=eos_ids)


def _draws_in_python(model: UserModel, row: Row, signature: Signature) -> bool:
    def state() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = state()
    _accepts(model, _token_source(signature, 0)(2), row)
    return state() != before


def _search(model: UserModel, rows: Sequence[Row], signature: Signature, make: MakeEngine) -> Captured:
    attempts = _Attempts(rows, model, signature, make)
    best = attempts.best(model)
    if (best is None or best.fallback_reasons) and attempts.narrow(model):
        narrower = attempts.best(model)
        best = narrower if best is None or (narrower and not narrower.fallback_reasons) else best
    if best:
        return best
    failure = attempts.failure
    if isinstance(model, StartAndStep) and rows[0]:
        best = attempts.best(ForeignStart(model, attempts.prober))
    if best is None:
        if _draws_in_python(model, rows[0], signature):
            failure = "it draws Python's or NumPy's random numbers, so it gives different results each time"
        return Captured(attempts.signature, (), (), (f"the model cannot be recorded: {failure}",))
    rest = (reason for reason in best.fallback_reasons if not reason.startswith(LABEL))
    return replace(
        best,
        fallback_reasons=(f"the start runs in PyTorch, as it cannot be recorded: {failure}", *rest),
        precedent=None,
    )


def _without_unread_noise(found: Captured) -> Captured:
    """Code such as LayerDrop draws in eval mode too, and then ignores what it drew."""
    is_read = any(node.op == "uniform" for plan in found.plans for node in plan.nodes)
    if is_read or not found.plans or not found.signature.draws_noise:
        return found
    plans = tuple(replace(plan, inputs=plan.inputs[:-1]) for plan in found.plans)
    return replace(found, plans=plans, signature=replace(found.signature, draws_noise=False))


def capture(
    model: UserModel,
    rows: Sequence[Row],
    signature: Signature,
    make: MakeEngine,
    precedent: Precedent | None = None,
    follows_noise: bool = False,
) -> Captured:
    """With `follows_noise`, a plan may draw random numbers in the model's stead."""
    make(Plan((), 0, (), (ops.const(0),)))  # a bad option is the caller's error, and no reason to fall back
    with for_capture():
        if precedent is not None and (best := _again(model, precedent, make)):
            return best
        signature = _described(model, rows[0], signature)
        tokens = _token_source(signature, 0)(2)
        if follows_noise:
            model.find_noise(rows[0], tokens)
        best = _search(model, rows, replace(signature, draws_noise=model.noise_key is not None), make)
        best = _without_unread_noise(best)
        return replace(best, cautions=tuple(cautions(model, rows[0], tokens)))
