"""Text in and out, with a Hugging Face `tokenizers` tokenizer."""

from .context import Context, contexts_after, texts_in
from .spellings import Spellings
from .stream import TextStream
from .tokenizer import Tokenizer, missing_tokenizer

__all__ = [
    "Context",
    "Spellings",
    "TextStream",
    "Tokenizer",
    "contexts_after",
    "missing_tokenizer",
    "texts_in",
]
