"""Remove credentials from a configuration, since reports get shared."""

import math
import re
from itertools import pairwise
from typing import Any

from ._tags import words

REDACTED = "<redacted>"

_SECRET_WORD = re.compile(
    r"secrets?$|password|passwd|passphrase|credential|authorization|webhook|cookie"
    r"|(api|access|auth|private)(key|token)|hftoken"
)
_SECRET_LAST_WORD = {"token", "key", "auth", "pass", "pwd", "pat", "dsn", "sig", "signature"}
# A word before "token" or "key" that makes it a vocabulary entry or a field name.
_HARMLESS_QUALIFIER = re.compile(
    r"bos|eos|sos|pad|padding|unk|unknown|oov|sep|cls|mask|blank|start|end|stop|special|per"
    r"|input|output|label|target|source|text|image|metric|monitor|sort"
)
_CREDENTIAL_QUALIFIER = {"api", "access", "auth", "private", "hf", "hub"}

_KNOWN_FORMAT = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|glpat-[\w-]{16,}"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v1_\w+|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
    r"|(?<=Bearer )[^\s'\"]+|(?<=://)[^/\s]+(?=@)|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*"
)
# name=value, "name": value or --name value, inside a command line, an address or nested JSON.
_NAME = re.compile(r"(?<![\w-])(?:([\w-]+)\\?['\"]?\s*[=:]\s*|(--[\w-]+)['\",]*\s+)")
_VALUE = re.compile(r"\"[^\"]*\"|'[^']*'|(?:(?:Basic|Bearer|Token) )?[^\s&,;)}]+")


def redact(value: Any, name: str = "") -> Any:
    """A copy of ``value``, the setting called ``name``, without secrets and fit for strict JSON."""
    if value is None or isinstance(value, bool) or value == "":
        return value
    if _names_secret(name):
        return REDACTED
    if isinstance(value, dict):
        return {_redact_text(str(key)): redact(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # In an argument list a flag names the item after it.
        flags = [item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else "" for item in value]
        return [redact(item, flag) for item, flag in zip(value, ["", *flags])]
    if isinstance(value, int | float):
        return value if isinstance(value, int) or math.isfinite(value) else str(value)
    return _redact_text(str(value))


def _names_secret(name: str) -> bool:
    parts = [word for word in words(name) if not word.isdigit()]
    if any(_SECRET_WORD.search(word) for word in parts):
        return True
    if any(
        a in _CREDENTIAL_QUALIFIER and b in ("key", "keys", "token", "tokens") for a, b in pairwise(parts)
    ):
        return True
    if not parts or parts[-1] not in _SECRET_LAST_WORD:
        return False
    return len(parts) == 1 or not _HARMLESS_QUALIFIER.fullmatch(parts[-2])


def _redact_text(text: str) -> str:
    text = _KNOWN_FORMAT.sub(REDACTED, text)
    position = 0
    while name := _NAME.search(text, position):
        position = name.end()
        if _names_secret(name[1] or name[2]) and (value := _VALUE.match(text, position)):
            text = text[:position] + REDACTED + text[value.end() :]
    return text
