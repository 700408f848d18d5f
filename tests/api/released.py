"""Pickles and tokens of release ae0e016. Only that release may write them: `python -m api.released`."""

import collections
import json
import pickle
import warnings
import zipfile
from pathlib import Path

import torch
from api import models
from api.models import BATCH, BOS, CHAT, EOS, ODD_SOURCE, SOURCES, rows_of

import bigru_rt

DATA = Path(__file__).parent / "data"
Tags = collections.namedtuple("Tags", "tags last")


class NamedTagger(models.Tagger):
    def forward(self, tokens):
        outputs = super().forward(tokens)
        return Tags(outputs["tags"], outputs["last"])


def _pieces(runtime):
    state, settings = runtime.prefill(SOURCES), {**CHAT, "seed": 5, "min_new_tokens": 4}
    state.feed([BOS, 5, 6])
    first = models.in_pieces(state, [3, 2], **settings)
    state.step(7)
    return first + rows_of(state.fork([4, 0, 0]).generate(**settings))


def _torch_seeded(runtime):
    torch.manual_seed(3)
    calls = [{"top_k": 9}, {}, {"top_p": 0.9, "seed": [None, 4, None]}]
    return [rows_of(runtime.generate(BATCH, **settings)) for settings in calls]


def _sampled(_):
    logits = torch.linspace(-2, 2, 69).sin().reshape(3, 23) * 3
    return bigru_rt.sample(logits, history=[[1, 2], [], [7] * 9], seed=8, **CHAT).tolist()


CALLS = {
    "one seed": lambda r: rows_of(r.generate(SOURCES, seed=1, prompt=[BOS, 4], **CHAT)),
    "a seed a row": lambda r: rows_of(r.generate(SOURCES, seed=[9, 8, 7, 2**64 - 1, 0], min_p=0.05)),
    "samples": lambda r: rows_of(r.generate(SOURCES, num_samples=3, seed=2, **CHAT)),
    "samples of listed seeds": lambda r: rows_of(r.generate(BATCH, num_samples=2, seed=[1, 2, 3], **CHAT)),
    "many rows": lambda r: rows_of(r.generate(SOURCES * 60, max_new_tokens=2, seed=4, temperature=2)),
    "stream": lambda r: models.streamed(r.stream(SOURCES, seed=6, stop=[[9], [4, 4]], **CHAT)),
    "beams": lambda r: rows_of(r.generate(SOURCES, num_beams=3, n_best=2, logit_bias={EOS: 2.0})),
    "pieces": _pieces,
    "torch's seed": _torch_seeded,
    "the sampler alone": _sampled,
}


def _objects(folder):
    from bigru_rt.models import pronouncer

    translator = models.compiled(models.lively(models.Translator))
    translator.limits.max_beams = 7
    tagger = bigru_rt.compile_forward(models.lively(NamedTagger), example=models.EXAMPLE, device="cpu")
    tagger.save(folder / "tagger.bigru")
    loaded = bigru_rt.load(folder / "tagger.bigru", device="cpu")
    moody = models.lively(models.Moody)
    return {
        "runtime": translator,
        "guarded": models.compiled(moody),
        "unrecorded": models.compiled(models.lively(models.Counting)),
        "accelerated": bigru_rt.accelerate(moody.translate, example=(models.EXAMPLE,), eos_id=EOS),
        "forward": tagger,
        "loaded forward": loaded,
        "outputs": loaded(BATCH.numpy()),
        "limits": translator.limits,
        "generation": translator.generate(BATCH, logprobs=True, attention=True, max_new_tokens=5),
        "beams": translator.generate(SOURCES, num_beams=2, max_new_tokens=5),
        "moved generation": models.compiled(moody).generate([[4], [ODD_SOURCE]], max_new_tokens=5),
        "text": pronouncer().generate(["hello"]),
        "error": bigru_rt.StrictError("refused"),
    }


if __name__ == "__main__":
    import tempfile

    from api import released

    warnings.simplefilter("ignore")
    runtime = models.compiled(models.lively(models.Translator))
    (DATA / "released_tokens.json").write_text(json.dumps({k: call(runtime) for k, call in CALLS.items()}))
    with tempfile.TemporaryDirectory() as folder:
        objects = released._objects(Path(folder))
    with zipfile.ZipFile(DATA / "released_pickles.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in objects.items():
            archive.writestr(name, pickle.dumps(value))
