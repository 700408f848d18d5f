"""Times whole requests on a GPU, beside eager PyTorch (cuDNN) and PyTorch under a CUDA graph.

It also times streams and the CPU engine, and prints what device="auto" estimates
for both. The weights are random, so nothing is downloaded.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
from torch import nn

import bigru_rt

TOKENS = 32
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "presence_penalty": 0.3, "frequency_penalty": 0.3}
# name: vocabulary, embedding width, hidden width, rows, source length
SHAPES = {
    "small": (4000, 128, 256, 1, 32),
    "large": (32000, 256, 512, 1, 64),
    "batch": (4000, 128, 256, 32, 32),
}


class Translator(nn.Module):
    """A CNN and BiGRU encoder, and a GRU decoder with Bahdanau attention."""

    def __init__(self, vocab, width, hidden):
        super().__init__()
        self.words, self.local = nn.Embedding(vocab, width), nn.Conv1d(width, width, 3, padding=1)
        self.reader = nn.GRU(width, hidden // 2, batch_first=True, bidirectional=True)
        self.initial, self.keys, self.ask = (nn.Linear(hidden, hidden) for _ in range(3))
        self.energy, self.cell = nn.Linear(hidden, 1, bias=False), nn.GRUCell(width + hidden, hidden)
        self.head = nn.Linear(hidden, vocab)

    def start(self, source):
        memory, ends = self.reader(self.local(self.words(source).transpose(1, 2)).relu().transpose(1, 2))
        return self.initial(torch.cat([ends[0], ends[1]], 1)).tanh(), memory, self.keys(memory)

    def step(self, token, state):
        hidden, memory, keys = state
        weights = self.energy((keys + self.ask(hidden)[:, None]).tanh())[:, :, 0].softmax(1)
        hidden = self.cell(torch.cat([self.words(token), (weights[:, None] @ memory)[:, 0]], 1), hidden)
        return self.head(hidden), (hidden, memory, keys)


def pytorch_request(model, source):
    """The same sampling in PyTorch. It never waits for the device, so it can be captured whole."""
    state, token = model.start(source), torch.ones_like(source[:, 0])
    counts = torch.zeros(len(source), model.head.out_features, device=source.device)
    one, tokens = torch.ones_like(counts[:, :1]), []
    for _ in range(TOKENS):
        logits, state = model.step(token, state)
        logits = logits - SAMPLING["presence_penalty"] * (counts > 0) - SAMPLING["frequency_penalty"] * counts
        best, ids = logits.topk(SAMPLING["top_k"])
        chances = (best / SAMPLING["temperature"]).softmax(1)
        chances = chances * (chances.cumsum(1) - chances < SAMPLING["top_p"])
        token = ids.gather(1, (chances / torch.empty_like(chances).exponential_()).argmax(1, keepdim=True))
        counts.scatter_add_(1, token, one)
        tokens.append(token := token[:, 0])
    return torch.stack(tokens, 1)


def graphed_pytorch(model, source):
    given, graph, stream = source.cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            pytorch_request(model, given)
    with torch.cuda.graph(graph, stream=stream):
        tokens = pytorch_request(model, given)

    def request():
        given.copy_(source)
        graph.replay()
        return tokens.cpu()

    return request


def median_seconds(request, repeats):
    """Every request starts and ends on the host, so the clock sees all of the device's work."""
    times = []
    for _ in range(3 + repeats):
        begin = time.perf_counter()
        request()
        times.append(time.perf_counter() - begin)
    return statistics.median(times[3:])


@torch.no_grad()
def measure(shape, device, precision, repeats):
    """Seconds for a request on each runtime, bigru_rt's for each further token, and the choice of "auto"."""
    vocab, width, hidden, rows, length = shape
    torch.manual_seed(0)
    model, source = Translator(vocab, width, hidden).eval(), torch.randint(3, vocab, (rows, length))
    options = {"precision": precision, "strict": True}
    runtime = bigru_rt.compile(model.start, model.step, example=(source,), bos_id=1, **options)
    choice = next(line for line in runtime.explain().splitlines() if line.startswith("device='auto'"))
    peer = copy.deepcopy(model).to(device)

    def ours(tokens):
        return median_seconds(
            lambda: runtime.generate(source, max_new_tokens=tokens, seed=0, **SAMPLING), repeats
        )

    def streamed():
        settings = {"max_new_tokens": TOKENS, "seed": 0, **SAMPLING}
        return median_seconds(lambda: list(runtime.stream(source, **settings)), repeats)

    runtime.to(device).warm_up(source, **SAMPLING)
    times = {"bigru_rt": ours(TOKENS)}
    further = (ours(5 * TOKENS) - times["bigru_rt"]) / (4 * TOKENS)
    times["eager"] = median_seconds(lambda: pytorch_request(peer, source.to(device)).cpu(), repeats)
    if device == "cuda":
        times["graphed"] = median_seconds(graphed_pytorch(peer, source), repeats)
    times["streamed"] = streamed()
    if precision != "float16":
        runtime.to("cpu")
        times["bigru_rt on the CPU"], times["streamed there"] = ours(TOKENS), streamed()
    return times, further, choice


def report(name, times, further, choice):
    ours = times["bigru_rt"]
    peers = (f"{peer} {t * 1e3:.2f} ms ({t / ours:.1f}x)" for peer, t in times.items() if peer != "bigru_rt")
    steps = f"{ours / TOKENS * 1e6:.1f} us a step in all, {further * 1e6:.1f} for each further one"
    return f"{name:6} bigru_rt {ours * 1e3:.2f} ms ({steps}); {'; '.join(peers)}\n       {choice}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="float32", help="of bigru_rt's weights; the peers use float32")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing was timed")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, requests of {TOKENS} tokens a row")
    for name, shape in SHAPES.items():
        print(report(name, *measure(shape, "cuda", options.precision, options.repeats)), flush=True)


if __name__ == "__main__":
    main()
