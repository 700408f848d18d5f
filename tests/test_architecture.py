"""The layers of docs/architecture.md hold, and no modules import each other."""

import ast
import graphlib
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    "_plan",
    "_text",
    "_backends",
    "_capture",
    "_files",
    "_fallback",
    "_runtime",
    "_batcher",
    "_optimize",
]
CLIENTS = ["compat", "bench", "_cli", "ray"]
INTERFACE = {"bigru_rt._runtime", "bigru_rt._runtime.recording"}


def runtime_nodes(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from runtime_nodes(child)


def imports():
    """What each module imports of the package, inside functions too."""
    files = (path.relative_to(ROOT) for path in (ROOT / "bigru_rt").rglob("*.py"))
    paths = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in files}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in runtime_nodes(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, ".".join(path.parent.parts))
                members = (f"{source}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in paths else source for member in members} & paths.keys()
    return graph


GRAPH = imports()


def layer(module):
    return [*module.split("."), ""][1]


def test_there_are_no_import_circles():
    assert len([*graphlib.TopologicalSorter(GRAPH).static_order()]) == len(GRAPH)


def test_each_layer_imports_only_from_those_before_it():
    order = {name: place for place, name in enumerate(LAYERS + CLIENTS)}
    edges = [(a, b) for a in GRAPH for b in GRAPH[a] if layer(a) in LAYERS and layer(b) in order]
    assert edges and [(a, b) for a, b in edges if order[layer(b)] > order[layer(a)]] == []


def test_clients_use_only_the_narrow_interface():
    edges = [(a, b) for a in GRAPH for b in GRAPH[a] if layer(a) in CLIENTS and layer(b) in LAYERS]
    assert edges and [(a, b) for a, b in edges if b not in INTERFACE] == []
