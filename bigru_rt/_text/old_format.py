"""Rewrites a tokenizer that `tokenizers` 1.x saved (format 2.0) for the releases before it (format 1.0).

The other way needs nothing, because 1.x reads both.
"""

from __future__ import annotations

import re
from typing import Any

Spec = dict[str, Any]

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_DEFAULTS: dict[str, Spec] = {  # what format 2.0 may leave out, and 1.0 may not
    "Split": {"behavior": "Isolated", "invert": False},
    "ByteLevel": _BYTE_LEVEL,
}
_REGEX_PARTS = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]|[$^]", re.DOTALL)


def _regex(regex: Any) -> str:
    """In Oniguruma, `^` and `$` match at every line."""
    if isinstance(regex, str):
        return regex
    pattern = str(regex["pattern"])
    if regex["syntax"] == "oniguruma":
        return pattern
    if re.search(r"\(\?[a-z]*[msU][a-z]*[:)]", pattern):
        raise ValueError(f"the flags in the pattern {pattern!r} need tokenizers 1.0 or newer")
    return _REGEX_PARTS.sub(lambda part: {"^": r"\A", "$": r"\z"}.get(part[0], part[0]), pattern)


def _component(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_component, value)]
    if not isinstance(value, dict):
        return value
    if "Regex" in value:
        return {"Regex": _regex(value["Regex"])}
    return _DEFAULTS.get(value.get("type", ""), {}) | {key: _component(item) for key, item in value.items()}


def _metaspace(replacement: str, prepend: str) -> Spec:
    return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": prepend, "split": False}


def _piece_normalizer(step: Spec | None) -> list[Spec]:
    """Its work was the first pre-tokenizer's."""
    if step is None:
        return []
    if step["type"] == "PrefixSpace":
        return [_metaspace(" ", "always")]
    if step["type"] == "Metaspace" and step["whitespace_match"] == "only_space":
        return [_metaspace(step["replacement"], step["prepend"])]
    if step["type"] == "Metaspace" and step["prepend"] == "always":
        return [{"type": "WhitespaceSplit"}, _metaspace(step["replacement"], "always")]
    raise ValueError(f"the piece normalizer {step} needs tokenizers 1.0 or newer")


def _post_processor(template: Spec | None) -> Spec | None:
    if template is None:
        return None
    single, special = [], {}
    for part in template["single"]:
        if "seq" in part:
            single.append({"Sequence": {"id": part["seq"], "type_id": 0}})
        else:
            name = str(part["ids"])
            special[name] = {"id": name, "ids": part["ids"], "tokens": [name] * len(part["ids"])}
            single.append({"SpecialToken": {"id": name, "type_id": 0}})
    pair = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]  # required, and never used
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def to_old_format(spec: Spec) -> Spec:
    if spec["version"] != "2.0":
        raise ValueError(f"its format is {spec['version']}; upgrade tokenizers")
    model = dict(spec["model"])
    if model["type"] == "WordPiece" and model.get("max_input_chars_per_word") is None:
        model["max_input_chars_per_word"] = 100
    splitters = _piece_normalizer(spec.get("piece_normalizer"))
    if spec["pre_tokenizer"]:
        splitters.append(_component(spec["pre_tokenizer"]))
    if model.pop("byte_level", False):
        splitters.append(_BYTE_LEVEL)
    return {
        "version": "1.0",
        "truncation": spec["truncation"],
        "padding": spec["padding"],
        "added_tokens": spec["added_tokens"],
        "normalizer": _component(spec["normalizer"]),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": _post_processor(spec["post_processor"]),
        "decoder": _component(spec["decoder"]),
        "model": model,
    }
