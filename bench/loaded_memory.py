"""The resident memory of each loaded shape, beside its weights. On Linux: python bench/loaded_memory.py"""

import subprocess
import sys
import tempfile
from pathlib import Path

import bigru_rt
from bigru_rt.bench._sources import pieces_of

SHAPES = "g2p small large chars embed lstm tagger ocr recommend".split()

# Loading a tiny model first gives the bare process every module that loading needs.
GROWTH = """
import mmap, pathlib, sys, bigru_rt
resident = lambda: int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
bigru_rt.load(sys.argv[1], device="cpu")
bare = resident()
model = bigru_rt.load(sys.argv[2], device="cpu")
print(resident() - bare)
"""


def save(shape: str, path: Path) -> int:
    """Returns the bytes of its weights."""
    pieces = pieces_of(shape)
    if "forward" in pieces:
        model = pieces["forward"]
        bigru_rt.compile_forward(model, example=pieces["example"], device="cpu").save(path)
    else:
        model = pieces["step"].__self__
        bigru_rt.compile(**pieces, device="cpu").save(path)
    return sum(weight.nbytes for weight in model.parameters())


def main() -> None:
    print("| Shape | Weights, MB | Loaded, MB | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        tiny, path = Path(folder, "tiny.bigru"), Path(folder, "model.bigru")
        save("sensor", tiny)
        for shape in SHAPES:
            weights = save(shape, path)
            loaded = int(subprocess.check_output([sys.executable, "-c", GROWTH, tiny, path]))
            print(f"| `{shape}` | {weights / 1e6:.1f} | {loaded / 1e6:.1f} | {loaded / weights:.2f} |")


if __name__ == "__main__":
    main()
