"""What the backend finds out about its machine and its installation, and the fingerprint."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from native import plans
from native.plans import normal, translator

import bigru_rt
from bigru_rt._backends import native
from bigru_rt._backends.native.threads import MOST_BY_DEFAULT, threads_for
from bigru_rt._plan import ops

V2, V1 = {"proc/self/cgroup": "0::/pod/job"}, {"proc/self/cgroup": "5:memory:/\n4:cpu,cpuacct:/job"}
QUOTA_V1 = {"sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("cpus", "files", "expected"),
    [
        (3, {}, 3),
        (200, {}, MOST_BY_DEFAULT),
        (4, {SIBLINGS.format(cpu): f"{cpu % 2},{cpu % 2 + 2}" for cpu in range(4)}, 2),
        (6, V2 | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000"}, 6),
        (6, V2 | {"sys/fs/cgroup/pod/job/cpu.max": "400000 100000", "sys/fs/cgroup/pod/cpu.max": "25 10"}, 2),
        (6, V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (6, V1 | QUOTA_V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000"}, 3),
        (6, V1 | QUOTA_V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 6),
    ],
)
def test_default_threads(tmp_path, cpus, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads_for(set(range(cpus)), tmp_path) == expected


def test_the_override_picks_the_instruction_set(monkeypatch):
    monkeypatch.setenv("BIGRU_RT_ISA", "baseline")
    assert native.supported_instruction_sets()[-1] in native.NativeEngine(translator(), 1).describe()[0]
    monkeypatch.setenv("BIGRU_RT_ISA", "mmx")
    with pytest.raises(ValueError, match="BIGRU_RT_ISA is 'mmx', but this processor runs only"):
        native.NativeEngine(translator(), 1)


@pytest.mark.parametrize(("installed", "reason"), [(False, "has not been built"), (True, "hides the build")])
def test_a_missing_extension_is_explained(tmp_path, installed, reason):
    source = Path(bigru_rt.__file__).parent
    shutil.copytree(source, tmp_path / "bigru_rt", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (tmp_path / "site/bigru_rt").mkdir(parents=True)
    if installed:
        (tmp_path / "site/bigru_rt/_native.abi3.so").touch()
    # -S keeps an editable install's import hook from finding the real extension.
    script = (
        f"import sys; sys.path += {sys.path!r}; from bigru_rt._backends import native;"
        "sys.path[1:] = ['site'];"
        "print(native.unavailable_reason())"
    )
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert reason in done.stdout, done.stderr


def test_limits_are_measured():
    assert all(0 < figure < np.inf for figure in native.measure_limits(2, 1 << 20))


def test_the_fingerprint_depends_on_contents_only():
    large = normal(0, 700, 301)
    hashes = {native.fingerprint([x], n) for x in (large, np.asfortranarray(large)) for n in (1, 2, 3)}
    assert len(hashes) == 1


@pytest.mark.parametrize("base", [np.zeros((5, 16), "f4"), normal(0, 5, 16)])
def test_the_fingerprint_notices_every_pair_of_sign_flips(base):
    hashes = [native.fingerprint([base], 1)]
    for places in itertools.combinations(range(base.size), 2):
        edited = base.copy()
        edited.flat[list(places)] *= -1
        hashes.append(native.fingerprint([edited], 1))
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize("width", [1, 2, 4, 16, 1 << 14])
def test_the_fingerprint_notices_order_and_boundaries(width):
    rows = normal(0, 4, width)
    variants = [[rows[list(order)]] for order in itertools.permutations(range(4))]
    variants += [
        [rows[:1], rows[1:]],
        [rows[:2], rows[2:]],
        [rows, rows[:0]],
        [np.append(rows, rows[0, 0] * 0)],
    ]
    assert len({native.fingerprint(arrays, 2) for arrays in variants}) == len(variants)


def test_the_bfloat16_instruction_gives_the_bits_of_multiply_adds(monkeypatch):
    """The engine picks between the two by the clock, so they must agree."""
    if "avx512_bf16" not in native.supported_instruction_sets():
        pytest.skip("this processor has no bfloat16 dot products")
    x = ops.given((plans.N, 301), 0)
    plan = plans.forward_plan([x], plans.dense(7, plans.recurrent_layer(0, x, 75, 2), 51))
    row = plans.normal(0, 20, 301) * np.logspace(-6, 1, 301, dtype=np.float32)
    results = []
    for name in ("avx512_bf16", "avx512"):
        monkeypatch.setenv("BIGRU_RT_ISA", name)
        results.append(plans.run_forward(plan, row, precision="bfloat16_dot")[0][0])
    np.testing.assert_array_equal(*results)
