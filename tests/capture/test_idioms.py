import pytest
import torch
from capture import published
from capture.reference import assert_same_decoder, compiled, lively

import bigru_rt


def built(kind):
    torch.manual_seed(0)
    return lively(kind())


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("kind", published.MODELS)
def test_start_and_step(kind, backend):
    model = built(kind)
    assert_same_decoder(compiled(model, backend=backend), model)


@pytest.mark.parametrize("kind", published.MODELS)
def test_own_loop(kind):
    model = built(kind)

    def translate(*inputs, max_len=9):
        state, token, tokens = model.start(*inputs), torch.ones(len(inputs[0]), dtype=torch.long), []
        for _ in range(max_len):
            scores, state = model.step(token, state)
            token = scores.argmax(-1).view(-1)
            tokens.append(token)
        return torch.stack(tokens, 1)

    scores = getattr(model, "scores", "logits")
    runtime = bigru_rt.accelerate(
        translate, example=model.inputs(2, 7), scores=scores, strict=True, device="cpu"
    )
    assert_same_decoder(runtime, model)


@pytest.mark.parametrize("kind", published.MODELS)
def test_a_saved_plan_is_the_same_model(kind, tmp_path):
    model = built(kind)
    compiled(model).save(tmp_path / "model.bigru")
    assert_same_decoder(bigru_rt.load(tmp_path / "model.bigru", device="cpu"), model, shapes=[(2, 5)])


@pytest.mark.parametrize(
    "kind", [published.RepeatedVector, published.ConvolutionBank, published.TextInPictures]
)
def test_additive_attention_is_fused_and_its_keys_are_projected_once(kind):
    step = compiled(built(kind)).explain().partition("Each step:")[2].partition("Carried")[0]
    assert "fused Bahdanau attention" in step
    assert "softmax" not in step
    assert step.count("linear") == 2  # the query and the output
