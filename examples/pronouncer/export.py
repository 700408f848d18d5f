"""Compile the trained pronouncer into one model file, and measure that file on the held-out words."""

import argparse
from pathlib import Path

import torch
from lexicon import (
    BOS_ID,
    EOS_ID,
    MAX_PHONEMES,
    PAD_ID,
    Lexicon,
    compiled,
    describe_errors,
    letter_tokenizer,
    load_cmudict,
    phoneme_tokenizer,
    split_by_word,
)
from pronouncer import CHECKPOINT_NAME, DEFAULT_RUN, Pronouncer, load_checkpoint

import bigru_rt

# Name, precision of the weights, beams.
DECODINGS = [("greedy", "float32", 1), ("beam 4", "float32", 4), ("greedy, int8", "int8", 1)]


def export(model: Pronouncer, path: Path) -> None:
    letters = letter_tokenizer()
    example = torch.tensor([compiled(letters).encode("example").ids])
    runtime = bigru_rt.compile(
        model.start,
        model.step,
        example=(example,),
        bos_id=BOS_ID,
        eos_id=EOS_ID,
        pad_id=PAD_ID,
        device="cpu",
        strict=True,
    )
    print(runtime.explain())
    path.parent.mkdir(parents=True, exist_ok=True)
    runtime.save(path, tokenizer=phoneme_tokenizer(), source_tokenizer=letters)
    print(f"saved {path}: {path.stat().st_size:,} bytes")


def report_errors(path: Path, held_out: Lexicon) -> None:
    words = list(held_out)
    print(f"word error rate on {len(words):,} held-out words")
    for name, precision, beams in DECODINGS:
        runtime = bigru_rt.load(path, device="cpu", precision=precision)
        texts = runtime.generate(words, num_beams=beams, max_new_tokens=MAX_PHONEMES).text
        print(f"  {name}: {describe_errors(dict(zip(words, texts, strict=True)), held_out)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the model file to write, such as pronouncer.bigru")
    parser.add_argument("--run", type=Path, default=DEFAULT_RUN, help="the folder that train.py wrote")
    arguments = parser.parse_args()
    if not (arguments.run / CHECKPOINT_NAME).is_file():
        parser.error(f"there is no {CHECKPOINT_NAME} in {arguments.run}: run train.py first")

    export(load_checkpoint(arguments.run), arguments.path)
    report_errors(arguments.path, split_by_word(load_cmudict()).test)


if __name__ == "__main__":
    main()
