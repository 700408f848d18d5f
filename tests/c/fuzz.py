"""Damages and forges model files, and has `fuzz_driver.cpp` load and run them.

`python -m c.fuzz DRIVER SEED COUNT [MODEL...]`; without models it makes its own. A case depends only on its
number and the models, so SEED with a COUNT of 1 repeats it.
"""

import collections
import json
import os
import random
import re
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
from api.fuzz import mutate
from c import samples

from bigru_rt._files import container

SECONDS_A_CASE = 60
ASAN_OPTIONS = "allocator_may_return_null=1:max_allocation_size_mb=32:alloc_dealloc_mismatch=0"


def with_other_bytes(data, generator):
    start = generator.randrange(len(data))
    source = generator.randrange(len(data))
    others = [b"", generator.randbytes(generator.choice([1, 8])), data[source : source + 30], b"[" * 50_000]
    return data[:start] + generator.choice(others) + data[start + generator.choice([0, 1, 1, 8, 30, 10**9]) :]


def with_other_values(text, generator):
    value = json.loads(text)
    for _ in range(generator.choice([1, 1, 1, 2, 3])):
        mutate(value, generator)
    return json.dumps(value).encode()


def with_other_numbers(text, generator):
    """Most numbers are places in a table, so these files often pass validation and go on to run."""
    pieces = re.split(rb"(?<=[\[,:])(-?\d+)(?=[],}])", text)
    for _ in range(generator.choice([1, 1, 2, 4])):
        place = generator.randrange(1, len(pieces), 2)
        old, neighbour = (
            int(pieces[place]),
            int(generator.choice(pieces[1::2][max(place // 2 - 20, 0) :][:40])),
        )
        pieces[place] = b"%d" % generator.choice([old + 1, old - 1, neighbour, generator.randrange(12)])
    return b"".join(pieces)


def case(data, generator):
    """The header is read before the checksum. What lies behind it is changed and then sealed again."""
    roll, end = generator.random(), 8 + int.from_bytes(data[:8], "little")
    change = generator.choices([with_other_bytes, with_other_values, with_other_numbers], [1, 3, 6])[0]
    if roll < 0.03:
        return with_other_bytes(data, generator)
    if roll < 0.15:
        header = change(data[8:end], generator)
        return len(header).to_bytes(8, "little") + header + data[end:]
    description, tensors, _ = container.unpack("model", data, "the sample")
    if roll < 0.25:
        name = generator.choice([name for name in tensors if "spellings" in name] or sorted(tensors))
        flat = tensors[name].ravel()
        tensors[name] = generator.choice([flat[::-1], flat[1:], flat * 3, flat[:0], *tensors.values()]).copy()
    else:
        tensors["program"] = np.frombuffer(change(tensors["program"].tobytes(), generator), np.uint8)
    return container.pack("model", description, tensors)


def run(driver, seed, count, files):
    """How many cases were refused, only loaded, or ran."""
    outcomes, environment = collections.Counter(), os.environ | {"ASAN_OPTIONS": ASAN_OPTIONS}
    with subprocess.Popen(driver, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:

        def outcome(data, name):
            process.stdin.write(len(data).to_bytes(8, sys.byteorder) + data)
            process.stdin.flush()
            if not select.select([process.stdout], [], [], SECONDS_A_CASE)[0]:
                process.kill()
            answer = process.stdout.readline().decode().strip()
            assert answer, f"{name} ended the driver, or took too long"
            return answer

        for number, data in enumerate(files):
            assert outcome(data, f"model {number}") == "ran"
        for number in range(seed, seed + count):
            data = case(files[number % len(files)], random.Random(number))
            outcomes[outcome(data, f"case {number}")] += 1
    assert process.returncode == 0, "the driver failed as it ended: a leak?"
    return dict(outcomes)


if __name__ == "__main__":
    driver, seed, count, *paths = sys.argv[1:]
    print(run(driver, int(seed), int(count), [Path(path).read_bytes() for path in paths] or samples.files()))
