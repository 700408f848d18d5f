"""The private names that pickles of release 0.1.0 refer to, and where each is now."""

import functools
import pkgutil
import sys
import types
from typing import Any

# Old module -> old name -> where it is now.
_MOVED = {
    "compiled": {"_unpickled": "bigru_rt._runtime.compiled:_unpickled"},
    "engines": {"Options": "bigru_rt._fallback:Options"},
    "forward": {"Forward": "bigru_rt:Forward"},
    "limits": {"Limits": "bigru_rt:Limits"},
    "recipe": {"Recipe": "bigru_rt._runtime.source:ModelSource"},
    "results": {"Generation": "bigru_rt:Generation"},
    "runtime": {"Runtime": "bigru_rt:Runtime"},
    "text": {"Tokenizer": "bigru_rt._text:Tokenizer"},
    "model_file": {"_named_tuple": "bigru_rt._files.model_file:_named_tuple"},
}


def _find(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(names[name])


for _name, _names in _MOVED.items():
    _module = sys.modules[f"{__name__}.{_name}"] = types.ModuleType(f"{__name__}.{_name}")
    vars(_module)["__getattr__"] = functools.partial(_find, _names)
