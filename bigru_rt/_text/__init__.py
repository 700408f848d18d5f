"""Text in and out, with a Hugging Face `tokenizers` tokenizer."""

from .tokenizer import TextStream, Tokenizer, missing_tokenizer

__all__ = ["TextStream", "Tokenizer", "missing_tokenizer"]
