import torch
from torch import nn

MODELS = []


class Model(nn.Module):
    lengths = (12, 1, 2, 5, 37, 150)  # the first is the example's
    takes_batches = True  # and gives each row what it gives it alone

    def __init_subclass__(cls):
        MODELS.append(cls)

    def inputs(self, rows, length):
        return (torch.randn(rows, length, 6),)


def words(rows, length, top=30):
    return torch.randint(1, top, (rows, length))


def counts(rows, length):
    """Longest first. A single row may be padded too."""
    drawn = torch.randint(1, length + 1, (rows,)).sort(descending=True).values
    drawn[0] = length if rows > 1 or length % 2 else drawn[0]
    return drawn


def padded_words(rows, length):
    lengths = counts(rows, length)
    return words(rows, length) * (torch.arange(length) < lengths[:, None]), lengths
