"""Changes files' descriptions, seals them again, then loads and runs them.

`python -m api.fuzz SEED COUNT MODEL...`; a model's state, if it has one, is the same name with `.state`.
"""

import collections
import contextlib
import copy
import faulthandler
import random
import sys
import tempfile
from pathlib import Path

from api.scenarios import cap_memory

import bigru_rt
from bigru_rt._files import container

SOURCES = [[4, 9, 12, 5, 7], [13], [6, 6, 10]]
NUMBERS = [0, 1, -1, 2, 3, 7, 64, 1000, 2**24, 2**31 - 1, -(2**31), 2**63]
OTHERS = [None, True, 0.5, float("nan"), "", [], {}, [[1, ["symbol", 0, 0]]], [[-1, ["symbol", 0, 0]], [3]]]


def places_in(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], (list, dict)):
            yield from places_in(holder[key])


def mutate(description, generator):
    places = list(places_in(description))
    holder, key = generator.choice(places)
    old, roll = holder[key], generator.random()
    if roll < 0.1:
        del holder[key]
    elif roll < 0.2:
        holder[key] = copy.deepcopy(generator.choice(OTHERS + NUMBERS))
    elif type(old) is int and roll < 0.3:  # everywhere at once, so that shapes still agree
        new = generator.choice([*NUMBERS, old + 1, old - 1])
        for other, name in places:
            if type(other[name]) is int and other[name] == old and generator.random() < 0.9:
                other[name] = new
    elif type(old) is int and roll < 0.8:
        holder[key] = generator.choice([old + 1, old - 1, -old, old * 2, generator.choice(NUMBERS)])
    else:
        holder[key] = copy.deepcopy(generator.choice([h[k] for h, k in places if type(h[k]) is type(old)]))


def exercise(model):
    model.explain()
    if isinstance(model, bigru_rt.Forward):
        calls = [lambda: model(SOURCES), lambda: model([[4, 5]] * 2), lambda: model([])]
        calls += [lambda: model.chunked().feed(SOURCES)]
    else:
        few = {"max_new_tokens": 3}
        calls = [
            lambda: model.generate(SOURCES, top_k=3, seed=0, attention=True, logprobs=True, **few),
            lambda: model.generate(SOURCES, num_beams=2, **few),
            lambda: list(model.stream(SOURCES, prompt=[4], **few)),
            lambda: model.prefill(SOURCES).step(4),
            lambda: model.score(SOURCES, targets=[0, 0]),
        ]
    ran = 0
    for call in calls:
        with contextlib.suppress(ValueError, MemoryError):
            call()
            ran += 1
    return "ran" if ran else "loaded"


def attempt(path, scratch, generator):
    kind = "state" if path.with_suffix(".state").exists() and generator.random() < 0.2 else "model"
    source = path.with_suffix(".state") if kind == "state" else path
    description, tensors, _ = container.unpack(kind, source.read_bytes(), source.name)
    for _ in range(generator.choice([1, 1, 1, 2, 3])):
        mutate(description, generator)
    if kind == "state" and generator.random() < 0.5:
        name = generator.choice(sorted(tensors))
        tensors[name] = generator.choice([tensors[name] * -3, tensors[name][1:], *tensors.values()]).copy()
    scratch.write_bytes(container.pack(kind, description, tensors))
    try:
        if kind == "model":
            return exercise(bigru_rt.load(scratch, device="cpu", threads=1))
        state = bigru_rt.load(path, device="cpu", threads=1).restore(scratch)
        state.generate(max_new_tokens=3, top_k=3, repetition_penalty=2, stop=[[4, 4]])
        state.step(4)
        return "ran"
    except (ValueError, MemoryError):
        return "refused"


def main(seed, count, paths):
    outcomes = collections.Counter()
    cap_memory(512 << 20)
    with tempfile.TemporaryDirectory() as folder:
        for case in range(seed, seed + count):
            print(case, end=" ", file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(30, exit=True)
            outcomes[attempt(paths[case % len(paths)], Path(folder, "file"), random.Random(case))] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    faulthandler.enable()
    main(int(sys.argv[1]), int(sys.argv[2]), [*map(Path, sys.argv[3:])])
