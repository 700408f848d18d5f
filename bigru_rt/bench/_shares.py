"""How close the native CPU engine comes to this machine's measured limits."""

from __future__ import annotations

from .._runtime import CompiledModel, NativeEngine, Plan, flops_of_row, measure_limits, recurrent_weights
from ._job import Job
from ._ours import OurRunner
from ._results import Shares, Timing
from ._timing import settle

_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "bfloat16_dot": 2, "int8": 1}
# For each thread count. A shared machine has slow spells of seconds, which would flatter the share.
_best_gigaflops: dict[int, float] = {}


def _symbols(model: CompiledModel, plan: Plan, job: Job) -> list[int]:
    given = model.read(job.requests[0].inputs)[0].symbols[0].tolist()
    return given + [job.length] * (plan.symbols - len(given))  # those read from a tensor are packing lengths


def _step_bytes(engine: NativeEngine, runner: OurRunner, job: Job) -> int:
    """The weights that a step reads, for the mix of screened and dense steps that this job gets."""
    before, cost = engine.draws(), engine.cost()
    runner.run(job, job.requests[0])
    dense, screened = engine.draws().dense - before.dense, engine.draws().screened - before.screened
    return (dense * cost.step_bytes + screened * cost.screened_step_bytes) // max(dense + screened, 1)


def shares(runner: OurRunner, job: Job, timing: Timing) -> Shares | None:
    model: CompiledModel = runner.model._model
    if (
        model.plan is None
        or model.engine.placement is None
        or not isinstance(model.engine.placement.engine, NativeEngine)
    ):
        return None
    plan, engine, symbols = model.plan, model.engine.placement.engine, _symbols(model, model.plan, job)
    if job.new_tokens:
        working_set = read = _step_bytes(engine, runner, job)
        milliseconds = timing.fused_step_ms
    else:
        layers = recurrent_weights(plan, symbols)
        sizes = [weights * _WEIGHT_BYTES[engine.precision] for weights, _ in layers]
        read = sum(size * positions for size, (_, positions) in zip(sizes, layers))
        working_set, milliseconds = max(sizes, default=0), timing.request_ms
    read *= sum(1 for _ in model.read(job.requests[0].inputs)[0].chunks(model.engine.placement.chunk_rows))
    steps = job.new_tokens and job.new_tokens + len(job.prefix(job.requests[0])) - 1
    flops = job.rows * flops_of_row(plan, symbols, steps)
    settle()
    gigaflops, gigabytes = measure_limits(engine.threads, max(working_set, 1))
    gigaflops = _best_gigaflops[engine.threads] = max(gigaflops, _best_gigaflops.get(engine.threads, 0))
    return Shares(
        flop_share=flops / timing.request_ms / 1e6 / gigaflops,
        flops_per_request=flops,
        limit_gflop_per_second=gigaflops,
        bandwidth_share=read / milliseconds / 1e6 / gigabytes if read and milliseconds else None,
        working_set_bytes=working_set,
        limit_gb_per_second=gigabytes if working_set else None,
    )
