"""`make gpu`: builds, tests, sanitizes and times the GPU backend in at most 8 minutes, with no network.

It goes on after a failure, and writes its report as it goes. Exits 1 unless every stage passed.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "gpu"
SECONDS = 8 * 60 - 10
GRACE = 5  # seconds for an interrupted stage to say what it had found


class Stage(NamedTuple):
    name: str
    seconds: float  # kept for it. It also gets what the stages before it have left over
    command: str
    is_essential: bool = False  # the others would prove nothing without it


def stages():
    python, build = shlex.quote(sys.executable), shlex.quote(str(BUILD))
    pytest = f"{python} -m pytest -q --tb=short -p no:cacheprovider"
    # With torch's cache off, memcheck knows where each tensor ends.
    sanitizer = "PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no"
    machine = "import torch; print('torch', torch.__version__); print(torch.cuda.get_device_properties(0))"
    building = f"""
        rm -rf {build}/site && mkdir -p {build}/site && cp -RL bigru_rt {build}/site &&
        cp -R kernels {build}/site/bigru_rt && rm -f {build}/site/bigru_rt/*.so &&
        cmake -S . -B {build} -DBIGRU_CUDA=ON -DCMAKE_CUDA_FLAGS=-lineinfo -DPython_EXECUTABLE={python} &&
        cmake --build {build} --parallel {len(os.sched_getaffinity(0))} &&
        cmake --install {build} --prefix {build}/site"""
    real = "tests/gpu/test_real.py"
    kernel_tests = "self_check or test_linear or test_recurrent or test_attention or test_decoding or alone"
    # Triton lays out shared memory by itself, and racecheck objects to its threads writing the same place.
    racecheck = f"{sanitizer} --tool racecheck --kernel-name kns=bigru"
    sharing_tests = "self_check or test_decoding or every_length or every_rule or test_a_large_vocabulary"
    return [
        Stage("machine", 20, f'nvidia-smi; {python} -c "{machine}"', is_essential=True),
        Stage("build", 120, building),
        # Each in a process of its own, since CUDA does not recover from a kernel's fault.
        Stage("kernel tests", 40, f"{pytest} {real} -k 'not (TestEngine or TestGraphs or TestResident)'"),
        Stage("resident kernel tests", 30, f"{pytest} {real}::TestResident {real}::TestEngine"),
        Stage("graph tests", 40, f"{pytest} {real}::TestGraphs"),
        Stage("tests of use", 50, f"{pytest} tests/gpu/test_use.py"),
        Stage("memcheck", 60, f"{sanitizer} --tool memcheck {pytest} {real} -k '{kernel_tests}'"),
        Stage("racecheck", 60, f"{racecheck} {pytest} {real} -k '{sharing_tests}'"),
        Stage("benchmark", 50, f"{python} tests/gpu/benchmark.py"),
    ]


def run(command, seconds, write):
    """Passes on the command's output as it comes, and says how it ended."""
    process = subprocess.Popen(
        command,
        shell=True,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    is_late = threading.Event()

    def stop(how):
        is_late.set()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, how)

    grace = min(GRACE, seconds / 2)
    timers = [
        threading.Timer(seconds - grace, stop, [signal.SIGINT]),
        threading.Timer(seconds, stop, [signal.SIGKILL]),
    ]
    try:
        for timer in timers:
            timer.start()
        for line in process.stdout:
            write(line)
        status = process.wait()
        return "OUT OF TIME" if is_late.is_set() else f"FAILED with status {status}" if status else "passed"
    finally:
        for timer in timers:
            timer.cancel()
        stop(signal.SIGKILL)


def visit(stages, report, seconds):
    """Whether every stage passed."""
    deadline, outcomes = time.monotonic() + seconds, {stage.name: "NOT RUN" for stage in stages}
    report.parent.mkdir(parents=True, exist_ok=True)
    with report.open("w") as file:

        def write(text):
            for target in (file, sys.stdout):
                print(text, end="", file=target, flush=True)

        for number, stage in enumerate(stages):
            begun, kept_for_others = time.monotonic(), sum(later.seconds for later in stages[number + 1 :])
            write(f"\n== {stage.name}\n$ {stage.command.strip()}\n")
            outcomes[stage.name] = outcome = run(stage.command, deadline - begun - kept_for_others, write)
            write(f"== {stage.name}: {outcome}, after {time.monotonic() - begun:.0f} s\n")
            if stage.is_essential and outcome != "passed":
                break
        write("\n== summary\n" + "".join(f"{name}: {outcome}\n" for name, outcome in outcomes.items()))
    return set(outcomes.values()) == {"passed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report = parser.parse_args().report
    os.environ.setdefault("CUDAARCHS", "native")
    # The safe path keeps the checkout's source folder from hiding the package that was built.
    paths = filter(None, [str(BUILD / "site"), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONSAFEPATH="1", PYTHONUNBUFFERED="1")
    sys.exit(not visit(stages(), report, SECONDS))


if __name__ == "__main__":
    main()
