"""Tokenizers that transformers made: new ones, and the published ones where the Hub can be reached."""

import pytest
from text.test_runtime import reciter

transformers = pytest.importorskip("transformers")

STORY = "the quick brown fox jumped over 12 unhelpful dogs, and then it tokenized them. nobody objected"


def published(name):
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def trained(name):
    return getattr(transformers, name)().train_new_from_iterator([STORY], 300)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *((trained, name) for name in ["GPT2Tokenizer", "BertTokenizer"]),
        *(
            (published, name)
            for name in ["google-t5/t5-small", "openai-community/gpt2", "google-bert/bert-base-uncased"]
        ),
    ],
)
def test_a_story_reads_the_same_wherever_the_prompt_ends(make, name, tmp_path):
    tokenizer = make(name)
    ids = tokenizer.encode(STORY, add_special_tokens=False)
    runtime = reciter(tokenizer, ids, len(tokenizer), tmp_path)
    for cut in range(1, len(ids)):
        prompt = tokenizer.decode(ids[:cut])
        if tokenizer.encode(prompt, add_special_tokens=False) != ids[:cut]:
            continue  # T5 drops a space at the end
        settings = {"prompt": prompt, "max_new_tokens": len(ids) - cut}
        assert prompt + runtime.generate(**settings).text[0] == STORY
        assert prompt + "".join(piece for (piece,) in runtime.stream_text(**settings)) == STORY
        scores = runtime.score(prompt=prompt, targets=STORY[len(prompt) :])
        assert scores.shape == (1, len(ids) - cut) and scores.min() > -0.01
    for stop in (" ", "own f", "elp", "s, a", "."):
        count = next(count for count in range(len(ids)) if stop in tokenizer.decode(ids[:count]))
        assert runtime.generate(stop=stop, max_new_tokens=len(ids)).tokens[0].tolist() == ids[:count]
