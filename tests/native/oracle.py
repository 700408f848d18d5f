"""What the engine should compute: plans in float64, and the sampling rules by sorting."""

import numpy as np

from bigru_rt._backends.interface import Legacy
from bigru_rt._plan.evaluate import evaluate_nodes


class ReferenceRow:
    def __init__(self, plan, *inputs):
        self.plan, self.symbols = plan, [len(x) for x in inputs[:1]]
        self.start = {node: np.asarray(x, np.float32).astype(float) for node, x in zip(plan.inputs, inputs)}
        evaluate_nodes(plan.start_nodes, self.start, self.symbols)
        self.outputs = self.slots = [self.start[node] for node in plan.outputs]
        self.next_step = plan.first or plan.step

    def step(self, token):
        """The logits; `attention` is set too."""
        step, self.next_step = self.next_step, self.plan.step
        values = self.start | dict(zip(self.plan.slots, self.slots))
        values |= {node: np.array(token, float) for node in self.plan.nodes if node.op == "token"}
        evaluate_nodes(self.plan.step_nodes(step.roots), values, self.symbols)
        self.slots, self.attention = [values[node] for node in step.updates], values.get(step.attention)
        return values[step.logits]


def log_softmax(x):
    shifted = np.asarray(x, float) - np.max(x)
    return shifted - np.log(np.exp(shifted).sum())


def philox(counter, key):
    (a, b, c, d), (k0, k1), low = counter, key, 2**32 - 1
    for _ in range(10):
        p, q = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = (q >> 32) ^ b ^ k0, q & low, (p >> 32) ^ d ^ k1, p & low
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    return a, b, c, d


def uniform(seed, stream, position):
    def halves(x):
        return int(x) & (2**32 - 1), int(x) >> 32

    words = philox((*halves(position), *halves(stream)), halves(seed))
    return ((words[0] << 32 | words[1]) >> 11) / 2**53


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, flags=0):
    """The kept ids in order, and their probabilities."""
    logits = np.asarray(logits, float)
    order = np.argsort(-logits, kind="stable")
    order = order[logits[order] > -np.inf]
    if 0 < top_k < len(order):
        order = (
            order[logits[order] >= logits[order[top_k - 1]]]
            if flags & Legacy.TOP_K_KEEPS_TIES
            else order[:top_k]
        )
    weights = np.exp((logits - logits.max()) / temperature)
    if top_p < 1:
        share = np.cumsum(weights[order]) / weights[order].sum()
        short = (
            share <= top_p * (1 + 1e-9) if flags & Legacy.TOP_P_MUST_EXCEED else share < top_p * (1 - 1e-9)
        )
        order = order[: short.sum() + 1]
    ids = np.sort(order[weights[order] >= min_p])
    return ids, weights[ids] / weights[ids].sum()


def draw(logits, u, **settings):
    ids, chances = distribution(logits, **settings)
    return ids[np.searchsorted(np.cumsum(chances), u, side="right")]
