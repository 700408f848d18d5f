"""Train the pronouncer on the CMU Pronouncing Dictionary, and log to TensorBoard."""

import argparse
import json
import random
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from lexicon import (
    BOS_ID,
    EOS_ID,
    MAX_PHONEMES,
    PAD_ID,
    Lexicon,
    Split,
    compiled,
    describe_errors,
    letter_tokenizer,
    load_cmudict,
    phoneme_tokenizer,
    split_by_word,
    word_error_rate,
)
from pronouncer import DEFAULT_RUN, Pronouncer, Shape, State, save_checkpoint
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.tensorboard import SummaryWriter

LOG_EVERY_STEPS = 50


@dataclass(frozen=True)
class Recipe:
    epochs: int = 13
    batch_size: int = 256
    learning_rate: float = 5e-3
    warmup_share: float = 0.04
    weight_decay: float = 0.1
    label_smoothing: float = 0.05
    max_gradient_norm: float = 1.0
    seed: int = 0


class Batch(NamedTuple):
    letters: Tensor  # [rows, letters], never padded
    phonemes: Tensor  # [rows, longest]: BOS, the phonemes, EOS, then padding


def group_by_length(lexicon: Lexicon) -> list[Batch]:
    """Every listed pronunciation, in one batch for each number of letters."""
    letters, phonemes = compiled(letter_tokenizer()), compiled(phoneme_tokenizer())
    groups = defaultdict(list)
    for word, listed in lexicon.items():
        source = letters.encode(word).ids
        for pronunciation in listed:
            target = torch.tensor([BOS_ID, *phonemes.encode(pronunciation).ids, EOS_ID])
            groups[len(source)].append((source, target))
    return [
        Batch(
            torch.tensor([source for source, _ in pairs]),
            pad_sequence([target for _, target in pairs], batch_first=True, padding_value=PAD_ID),
        )
        for pairs in groups.values()
    ]


def shuffled_batches(groups: list[Batch], batch_size: int) -> list[Batch]:
    batches = [
        Batch(group.letters[rows], group.phonemes[rows])
        for group in groups
        for rows in torch.randperm(len(group.letters)).split(batch_size)
    ]
    random.shuffle(batches)
    return batches


def count_targets(batch: Batch) -> int:
    return int((batch.phonemes[:, 1:] != PAD_ID).sum())


def summed_loss(model: Pronouncer, batch: Batch, label_smoothing: float = 0.0) -> Tensor:
    """Teacher-forced cross-entropy, summed over every phoneme and EOS."""
    # With the longest rows first, each step drops the finished ones by slicing and computes no padding.
    lengths, order = (batch.phonemes != PAD_ID).sum(dim=1).sort(descending=True)
    phonemes = batch.phonemes[order]
    state = model.start(batch.letters[order])
    logits, targets = [], []
    for position in range(1, int(lengths[0])):
        live = int((lengths > position).sum())
        if live < len(state.hidden):
            state = State(*(part[:live] for part in state))
        step_logits, state = model.step(phonemes[:live, position - 1], state)
        logits.append(step_logits)
        targets.append(phonemes[:live, position])
    return nn.functional.cross_entropy(
        torch.cat(logits), torch.cat(targets), reduction="sum", label_smoothing=label_smoothing
    )


@torch.no_grad()
def mean_loss(model: Pronouncer, batches: list[Batch], label_smoothing: float = 0.0) -> float:
    total = sum(float(summed_loss(model, batch, label_smoothing)) for batch in batches)
    return total / sum(map(count_targets, batches))


@torch.no_grad()
def pronounce(model: Pronouncer, words: list[str]) -> dict[str, str]:
    """Greedy decoding in PyTorch alone."""
    letters, phonemes = compiled(letter_tokenizer()), compiled(phoneme_tokenizer())
    groups = defaultdict(list)
    for word in words:
        groups[len(letters.encode(word))].append(word)
    predicted: dict[str, str] = {}
    for group in groups.values():
        state = model.start(torch.tensor([letters.encode(word).ids for word in group]))
        token = torch.full((len(group),), BOS_ID)
        finished = torch.zeros(len(group), dtype=torch.bool)
        tokens: list[Tensor] = []
        while len(tokens) < MAX_PHONEMES and not finished.all():
            logits, state = model.step(token, state)
            token = logits.argmax(dim=1).masked_fill(finished, PAD_ID)
            finished |= token == EOS_ID
            tokens.append(token)
        predicted.update(zip(group, map(phonemes.decode, torch.stack(tokens, dim=1).tolist())))
    return predicted


def train(split: Split, shape: Shape, recipe: Recipe, run: Path) -> Pronouncer:
    """Train a new model. The log and each epoch's checkpoint go to the folder `run`."""
    torch.manual_seed(recipe.seed)
    random.seed(recipe.seed)
    model = Pronouncer(shape)
    train_groups, dev_groups = group_by_length(split.train), group_by_length(split.dev)
    batches = shuffled_batches(train_groups, recipe.batch_size)
    # A fixed divisor weighs every phoneme alike; a batch's own mean would favour rare word lengths.
    targets_per_batch = sum(map(count_targets, batches)) / len(batches)
    total_steps = recipe.epochs * len(batches)
    warmup_steps = max(1.0, recipe.warmup_share * total_steps)
    optimizer = torch.optim.AdamW(
        model.parameters(), recipe.learning_rate, (0.9, 0.98), weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup_steps, 1 - step / total_steps)
    )
    parameters = sum(weight.numel() for weight in model.parameters())
    started = time.monotonic()
    step, recent_loss, recent_targets = 0, 0.0, 0

    with SummaryWriter(str(run)) as log:
        log.add_text("config", json.dumps({**asdict(shape), **asdict(recipe), "parameters": parameters}))
        for epoch in range(1, recipe.epochs + 1):
            model.train()
            for batch in shuffled_batches(train_groups, recipe.batch_size):
                loss = summed_loss(model, batch, recipe.label_smoothing)
                optimizer.zero_grad()
                (loss / targets_per_batch).backward()
                nn.utils.clip_grad_norm_(model.parameters(), recipe.max_gradient_norm)
                optimizer.step()
                step += 1
                recent_loss += loss.item()
                recent_targets += count_targets(batch)
                if step % LOG_EVERY_STEPS == 0 or step == total_steps:
                    log.add_scalar("train/loss", recent_loss / recent_targets, step)
                    log.add_scalar("train/learning_rate", schedule.get_last_lr()[0], step)
                    recent_loss, recent_targets = 0.0, 0
                schedule.step()

            model.eval()
            dev_loss = mean_loss(model, dev_groups, recipe.label_smoothing)
            dev_errors = word_error_rate(pronounce(model, list(split.dev)), split.dev)
            log.add_scalar("validation/loss", dev_loss, step)
            log.add_scalar("validation/word_error_rate", dev_errors, step)
            save_checkpoint(model, run)
            print(
                f"epoch {epoch}/{recipe.epochs}: validation loss {dev_loss:.4f}, "
                f"word error rate {dev_errors:.2%}, {time.monotonic() - started:.0f} s",
                flush=True,
            )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, default=DEFAULT_RUN, help="folder for the log and checkpoint")
    parser.add_argument("--epochs", type=int, default=Recipe.epochs)
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")

    split = split_by_word(load_cmudict())
    print(f"words: {len(split.train):,} train, {len(split.dev):,} dev, {len(split.test):,} test", flush=True)
    model = train(split, Shape(), Recipe(epochs=arguments.epochs), arguments.run)
    print("test word error rate:", describe_errors(pronounce(model, list(split.test)), split.test))


if __name__ == "__main__":
    main()
