"""The engine: checks the kernels that a plan needs, and runs it in the resident kernel or as graphs."""

from __future__ import annotations

import functools
import warnings

import numpy as np
from torch import Tensor

from ..._errors import FallbackWarning
from ..._plan.graph import Node, Plan
from .. import pytorch
from ..interface import Batch, Column, Decoded, Fault, Request
from ..pytorch.frame import Frame
from ..pytorch.kernels import Kernels
from ..pytorch.plan_stepper import TorchStepper
from ..pytorch.program import Program
from ..pytorch.tensors import isolated
from ..resident import Unsupported
from .buckets import Dims
from .decoding import GraphedDecoding
from .device import Gpu, gpu_for
from .fused import FusedKernels
from .graphs import Graphs
from .resident import Resident
from .sampler import fused_sample
from .selfcheck import KERNELS, failures, reasons_for
from .start import GraphedStart
from .steps import STEPS_A_GRAPH, StepGraphs
from .warm_up import batches_up_to


def _kernels_of(node: Node) -> tuple[str, ...]:
    if node.attrs.get("cell") in KERNELS:
        return "linear", "gates", node["cell"]
    if node.definition.matrices:
        return ("linear",)
    return ("attention",) if node.op == "attention" else ()


def sample(
    logits: Tensor, request: Request, gpu: Gpu | None = None
) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
    """`pytorch.sample` for a CUDA tensor."""
    gpu = gpu or gpu_for(logits.device)
    if failed := failures(gpu, ["sampler"]):
        warnings.warn(f"bigru_rt: {reasons_for(failed)[0]}", FallbackWarning, stacklevel=2)
        return pytorch.sample(logits, request)
    return fused_sample(gpu, logits, request)


def resident_kernel(plan: Plan, precision: str) -> Resident:
    """On the current GPU, without an engine around it. Raises RuntimeError if it cannot be used."""
    gpu = gpu_for("cuda")
    if failed := failures(gpu, ["resident"]):
        raise RuntimeError(failed["resident"])
    with isolated(gpu.device):
        program = Program(plan, gpu.device, precision, Kernels())
    try:
        return Resident(gpu, program, [])
    except Unsupported as lack:
        raise RuntimeError(f"the resident kernel lacks {lack}") from None


class CudaEngine(pytorch.TorchEngine):
    """`fallback_reasons` names whatever does not run compiled. The caller warns of the first ones."""

    def __init__(
        self, plan: Plan, device: str = "cuda", precision: str = "float32", gpu: Gpu | None = None
    ) -> None:
        self._gpu = gpu = gpu or gpu_for(device)
        used = {kernel for node in plan.nodes for kernel in _kernels_of(node)}
        needed = [kernel for kernel in KERNELS if kernel in used or (kernel == "sampler" and plan.step)]
        failed = failures(gpu, needed)
        self._usable = [kernel for kernel in needed if kernel not in failed]
        self.fallback_reasons = reasons_for(failed)
        super().__init__(plan, str(gpu.device), precision, FusedKernels(gpu, self._usable))

        self._graphs = Graphs(gpu, self.fallback_reasons)
        self._graphed_start = GraphedStart(self.program, self._graphs)
        self._step_dims: Dims | None = None
        step = self.program.schedule(False, pytorch.Want.LOGITS) if plan.step else []
        if "sampler" in self._usable and not any(node.definition.needs_host(node) for node in step):
            self._step_dims = StepGraphs.dims_of(self.program)
        self._resident: Resident | None = None
        self._not_resident = "another kernel has failed"
        if not failed:
            self._make_resident()

    def _make_resident(self) -> None:
        try:
            resident = Resident(self._gpu, self.program, self.fallback_reasons)
        except Unsupported as lack:
            self._not_resident = f"it lacks {lack}"
            return
        if failed := failures(self._gpu, ["resident"]):
            self._not_resident = "it has failed its self-check"
            self.fallback_reasons.append(f"CUDA graphs replace the resident kernel: {failed['resident']}")
        else:
            self._resident = resident

    def describe(self) -> list[str]:
        precision, captures = self.program.precision, self._graphs.can_capture
        held = (
            "weights rounded to int8 but held as float32" if precision == "int8" else f"{precision} weights"
        )
        lines = [f"backend: CUDA on {self._gpu.name}, {held}"]
        lines.append(f"kernels that passed their self-check: {', '.join(self._usable) or 'none'}")
        if self._resident:
            lines.append(f"{self._resident.describe()}; the rest runs as follows")
        else:
            lines.append(f"the resident kernel is not used, since {self._not_resident}")
        if captures and self._graphed_start.is_possible:
            lines.append("start: one CUDA graph for small batches")
        if captures and self._step_dims is not None:
            lines.append(f"decoding: CUDA graphs of {STEPS_A_GRAPH} steps, with sampling on the device")
        elif self.program.plan.step:
            lines.append("decoding: launched from Python, a step at a time")
        return [*lines, self._graphs.describe(), *self.fallback_reasons]

    def warm_up(self, batch: Batch, request: Request | None) -> None:
        for part in batches_up_to(self.program.plan, batch):
            if request is None:
                self.forward(part)
            else:
                brief = request.select(np.arange(len(part)))
                brief.settings["max_new_tokens"] = 2  # the first step may have a plan of its own
                self.generate(part, brief)
                session, _ = self.prefill(part)  # streams and states have graphs of their own
                session.begin(brief)
                session.decode()
            with self._gpu.borrowed(), isolated(self.device):
                self._graphs.capture_all()

    def forward(self, batch: Batch) -> tuple[list[Column], list[Fault]]:
        outputs = self._resident.forward(batch) if self._resident else None
        return super().forward(batch) if outputs is None else (outputs, [])

    def prefill(self, batch: Batch, keep_tokens: bool = False) -> tuple[pytorch.SteppedSession, list[Fault]]:
        started = super().prefill(batch, keep_tokens)
        self._gpu.synchronize()  # the session may go on under another stream
        return started

    def generate(self, batch: Batch, request: Request) -> Decoded:
        if self._resident and (decoded := self._resident.generate(batch, request)):
            return decoded
        if request.on_step or request.processor:  # the caller's code must not keep the GPU from others
            return super().generate(batch, request)
        with self._gpu.borrowed():  # once, so that the steps are queued without waiting for the start
            return super().generate(batch, request)

    def _start(self, batch: Batch) -> Frame:
        return self._graphed_start.run(batch) or super()._start(batch)

    def _session(self, stepper: TorchStepper, keep_tokens: bool, keeps_state: bool) -> pytorch.SteppedSession:
        if "sampler" not in self._usable:
            return super()._session(stepper, keep_tokens, keeps_state)
        decoding = functools.partial(GraphedDecoding, self._graphs, self._step_dims, keeps_state)
        return pytorch.SteppedSession(
            stepper, keep_tokens, functools.partial(fused_sample, self._gpu), decoding
        )
