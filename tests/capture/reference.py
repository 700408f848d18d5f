"""Holds a compiled model to the PyTorch model, on rows that the compiler has not seen."""

import numpy as np
import torch

import bigru_rt

STEPS = 12


def lively(model, gain=2.0):
    """Default weights forget so fast that they would hide mistakes in the state."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "embed" not in name:
            weight.data *= gain
    for layer in model.modules():
        if getattr(layer, "running_mean", None) is not None:
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.5, 2)
    return model.eval().requires_grad_(False)


def assert_close(got, expected):
    expected = expected.double()
    scale = expected[expected.abs() < 1e4].abs().max().item() if (expected.abs() < 1e4).any() else 1
    torch.testing.assert_close(
        torch.as_tensor(got).double(), expected, rtol=1e-4, atol=1e-4 * max(scale, 1e-2), equal_nan=True
    )


def scores_alone(model, row, tokens):
    state, steps = model.start(*row), []
    for token in tokens:
        scores, state = model.step(token[None], state)
        steps.append(scores.flatten().clone())
    return torch.stack(steps)


def compiled(model, example=(2, 7), **options):
    options = {"strict": True, "device": "cpu", "scores": getattr(model, "scores", "logits"), **options}
    return bigru_rt.compile(model.start, model.step, example=model.inputs(*example), bos_id=1, **options)


def assert_same_decoder(runtime, model, shapes=((1, 1), (3, 6), (2, 41)), vocabulary=20):
    for rows, length in shapes:
        inputs = model.inputs(rows, length)
        rows = rows if inputs else 1
        tokens = torch.randint(3, vocabulary, (rows, STEPS))
        tokens[:, 0] = 1
        state = runtime.prefill(*inputs)
        scores = torch.stack([state.step(column) for column in tokens.T], 1)
        greedy = torch.as_tensor(runtime.generate(*inputs, max_new_tokens=STEPS, eos_id=[]).tokens)
        for k in range(rows):
            row = [x[k : k + 1] for x in inputs]
            assert_close(scores[k], scores_alone(model, row, tokens[k]))
            along = scores_alone(model, row, torch.cat([tokens[k, :1], greedy[k, :-1]]))
            lost = along.max(1).values - along[np.arange(STEPS), greedy[k]]
            assert lost.max() < 1e-4
