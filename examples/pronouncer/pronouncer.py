"""Letters to phonemes in plain PyTorch: a CNN-BiGRU encoder and a GRU decoder with Bahdanau attention."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from lexicon import LETTERS, PHONEMES, UNKNOWN_LETTER_ID
from torch import Tensor, nn

DEFAULT_RUN = Path("runs/pronouncer")
CHECKPOINT_NAME = "checkpoint.pt"


@dataclass(frozen=True)
class Shape:
    letter_width: int = 64
    conv_width: int = 96
    encoder_width: int = 112
    memory_width: int = 128
    attention_width: int = 64
    phoneme_width: int = 32
    decoder_width: int = 160
    readout_width: int = 128
    dropout: float = 0.1


class State(NamedTuple):
    hidden: Tensor  # [rows, decoder_width]
    context: Tensor  # [rows, memory_width]
    memory: Tensor  # [rows, letters, memory_width]
    keys: Tensor  # [rows, letters, attention_width]


class Pronouncer(nn.Module):
    """Nothing is masked, so the words of one batch must have the same number of letters."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        # Training never sees an unknown letter; padding_idx keeps its vector at zero.
        self.letters = nn.Embedding(len(LETTERS), shape.letter_width, padding_idx=UNKNOWN_LETTER_ID)
        self.conv = nn.Conv1d(shape.letter_width, shape.conv_width, kernel_size=3, padding=1)
        self.encoder = nn.GRU(
            shape.conv_width,
            shape.encoder_width,
            num_layers=2,
            bidirectional=True,
            batch_first=True,
        )
        self.to_memory = nn.Linear(2 * shape.encoder_width, shape.memory_width)
        self.memory_norm = nn.LayerNorm(shape.memory_width)
        self.to_hidden = nn.Linear(shape.memory_width, shape.decoder_width)

        self.to_keys = nn.Linear(shape.memory_width, shape.attention_width)
        self.to_query = nn.Linear(shape.decoder_width, shape.attention_width, bias=False)
        self.to_score = nn.Linear(shape.attention_width, 1, bias=False)

        self.phonemes = nn.Embedding(len(PHONEMES), shape.phoneme_width)
        self.decoder = nn.GRUCell(shape.phoneme_width + shape.memory_width, shape.decoder_width)
        self.readout = nn.Linear(shape.decoder_width + shape.memory_width, shape.readout_width)
        self.to_logits = nn.Linear(shape.readout_width, len(PHONEMES))
        self.dropout = nn.Dropout(shape.dropout)

    def start(self, letters: Tensor) -> State:
        """Encode letter ids, [rows, letters]."""
        features = torch.relu(self.conv(self.letters(letters).transpose(1, 2))).transpose(1, 2)
        encoded, _ = self.encoder(features)
        memory = self.memory_norm(self.to_memory(self.dropout(encoded)))
        context = memory[:, 0]
        return State(torch.tanh(self.to_hidden(context)), context, memory, self.to_keys(memory))

    def step(self, token: Tensor, state: State) -> tuple[Tensor, State]:
        """Take the last phoneme ids, [rows], and give the next ones' logits, [rows, phonemes]."""
        hidden = self.decoder(torch.cat([self.phonemes(token), state.context], dim=1), state.hidden)
        scores = self.to_score(torch.tanh(state.keys + self.to_query(hidden).unsqueeze(1))).squeeze(2)
        context = torch.bmm(torch.softmax(scores, dim=1).unsqueeze(1), state.memory).squeeze(1)
        features = torch.relu(self.readout(torch.cat([hidden, context], dim=1)))
        return self.to_logits(self.dropout(features)), State(hidden, context, state.memory, state.keys)


def save_checkpoint(model: Pronouncer, run: Path) -> None:
    unfinished = run / f"{CHECKPOINT_NAME}.partial"
    torch.save({"shape": asdict(model.shape), "weights": model.state_dict()}, unfinished)
    unfinished.replace(run / CHECKPOINT_NAME)


def load_checkpoint(run: Path) -> Pronouncer:
    checkpoint = torch.load(run / CHECKPOINT_NAME, weights_only=True)
    model = Pronouncer(Shape(**checkpoint["shape"]))
    model.load_state_dict(checkpoint["weights"])
    return model.eval()
