"""Small tokenizers of each family, in the format that every release of `tokenizers` reads."""

import json

import tokenizers

SPECIAL = ["<pad>", "<s>", "</s>"]
PAD, BOS, EOS = range(3)
TEXT = "naïve 你好 🦜 café ok"
WORDS = ["red", "fox", "ran", "far"]
LETTERS = [*"abcdefghijklmnopqrstuvwxyz.,"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def numbered(pieces):
    return {piece: k for k, piece in enumerate(pieces)}


def built(model, **parts):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": k, "content": name, **flags} for k, name in enumerate(SPECIAL)],
        **dict.fromkeys(
            ["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"]
        ),
        **parts,
        "model": model,
    }
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def ready(tokenizer):
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def merged(words):
    """The merges that build each word from the left, and the pieces that they make."""
    merges = list(dict.fromkeys((word[:k], word[k]) for word in words for k in range(1, len(word))))
    return merges, [*map("".join, merges)]


def byte_level(add_prefix_space=False, **parts):
    """As in GPT-2, with two tokens that each end one character and begin another."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letter = {byte: chr(byte) for byte in shown} | {byte: chr(256 + k) for k, byte in enumerate(hidden)}
    spanning = [letter[0xA0] + letter[0xE5], letter[0xBD] + letter[0x20]]
    merges, made = merged([*(letter[0x20] + word for word in WORDS), '."', *spanning])
    vocabulary = numbered([*SPECIAL, *(letter[byte] for byte in range(256)), *made])
    step = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return built(model, pre_tokenizer=step, decoder=step, **parts)


def byte_fallback(**parts):
    """As in Llama, where a word's space belongs to its token and the text's first space is dropped."""
    merges, made = merged("▁" + word for word in WORDS)
    vocabulary = numbered([*SPECIAL, *BYTES, "▁", *LETTERS, *made])
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return built(
        {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")],
        },
        decoder={
            "type": "Sequence",
            "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        **parts,
    )


def unigram(**parts):
    """As in T5, which also drops spaces at either end."""
    pieces = [*SPECIAL, "<unk>", "▁", *LETTERS, *("▁" + word for word in WORDS), "es"]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    return built(
        {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1.0] for piece in pieces]},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        decoder=metaspace,
        **parts,
    )


def wordpiece(**parts):
    """As in BERT."""
    pieces = [*SPECIAL, "[UNK]", *LETTERS, *("##" + letter for letter in LETTERS), *WORDS, "##es"]
    model = {"type": "WordPiece", "vocab": numbered(pieces), "unk_token": "[UNK]"}
    return built(
        model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={"type": "BertProcessing", "cls": ["<s>", BOS], "sep": ["</s>", EOS]},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        **parts,
    )


def word_ends(**parts):
    """As in GPT-1, where a word's last token is marked."""
    pieces = [*SPECIAL, *LETTERS, *(letter + "</w>" for letter in LETTERS)]
    return built(
        {"type": "BPE", "vocab": numbered(pieces), "merges": [], "end_of_word_suffix": "</w>"},
        pre_tokenizer={"type": "WhitespaceSplit"},
        decoder={"type": "BPEDecoder", "suffix": "</w>"},
        **parts,
    )


def words(**parts):
    model = {"type": "WordLevel", "vocab": numbered([*SPECIAL, "?", "yes", "no"]), "unk_token": "?"}
    return built(model, pre_tokenizer={"type": "WhitespaceSplit"}, **parts)


SUBWORDS = [byte_level, byte_fallback, unigram, wordpiece]
ALL = [*SUBWORDS, word_ends, words]
