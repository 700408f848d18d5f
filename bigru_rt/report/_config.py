"""Turn logged configuration text into the report's ``config`` sections."""

import ast
import json
import re
import warnings
from typing import Any

from ._redact import redact

HPARAMS_TAG = "_hparams_/session_start_info"
SECTION_OF_TAG = {
    "model_config": "model_config",
    "keras": "model_config",
    "args": "training_args",
    "training_args": "training_args",
    "config": "training_args",
    "hparams": "training_args",
    "hyperparameters": "training_args",
    HPARAMS_TAG: "training_args",
}

_MARKUP = re.compile(r"\A\s*(?:```\w*|<pre>)|(?:```|</pre>)\s*\Z")
_TABLE_ROW = re.compile(r"^\s*\|\s*([^|]+?)\s*\|\s*(.*?)\s*\|\s*$", re.MULTILINE)


def parse_config(tag: str, text: str) -> dict[str, Any]:
    text = _MARKUP.sub("", text).strip()
    for parse in (json.loads, _python_literal, _markdown_table):
        try:
            config = parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            continue
        if isinstance(config, dict):
            return _keras_outline(config) if tag == "keras" else config
    # The text is not quoted: secrets in a format that is not understood cannot be redacted.
    raise ValueError("it is not a JSON object, a Python dict or Namespace, or a Markdown table")


def merge_configs(by_tag: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Group the configurations into sections, with no secret left in them."""
    sections: dict[str, dict[str, Any]] = {}
    for tag, config in by_tag.items():
        if config:
            sections.setdefault(SECTION_OF_TAG[tag], {}).update(redact(config))
    return sections


def _python_literal(text: str) -> Any:
    """Read ``str(vars(args))`` or ``str(args)``. Nothing is executed."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text, mode="eval").body
    if isinstance(tree, ast.Call) and tree.keywords:
        return {keyword.arg: _literal_or_source(keyword.value) for keyword in tree.keywords}
    if isinstance(tree, ast.Dict):
        return {_literal_or_source(k): _literal_or_source(v) for k, v in zip(tree.keys, tree.values) if k}
    return None


def _literal_or_source(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)


def _markdown_table(text: str) -> dict[str, str] | None:
    return dict(_TABLE_ROW.findall(text)[2:]) or None  # after the heading and its rule


def _keras_outline(model: dict[str, Any]) -> dict[str, Any]:
    """Keras logs its whole graph; the list of layers is what a reader wants."""
    layers = model["config"]["layers"] if "layers" in model.get("config", {}) else []
    return {
        "architectures": [model["class_name"]],
        "model_type": "keras",
        "layers": [_keras_layer(layer) for layer in layers],
    }


def _keras_layer(layer: dict[str, Any]) -> str:
    options = layer["config"]
    sizes = [str(options[key]) for key in ("input_dim", "output_dim", "units", "filters") if key in options]
    if "layer" in options:
        sizes.append(_keras_layer(options["layer"]))
    return f"{layer['class_name']}({', '.join(sizes)})" if sizes else layer["class_name"]
