"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import mlx_runner

ROOT = Path(mlx_runner.__file__).parent

# A part may import from its own line and from those above it.
ORDER = [
    "results notebook errors checks units printable",
    "watchdog.settings",
    "checkpoints",
    "images kernels synthetic",
    "text models",
    "options",
    "protocol",
    "watchdog",
    "engine stream",
    "model loader",
    "server",
    "cli",
    "__main__ __init__",
]
RANKS = {part: rank for rank, line in enumerate(ORDER) for part in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def rank(module):
    return RANKS.get(module, RANKS[module.partition(".")[0]])


def imported(nodes):
    """The package's own modules that the statements name."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mlx_runner"):
            home = node.module.split(".")[1:]
            for alias in node.names:
                inner = ".".join([*home, alias.name])
                if inner in FILES or home:
                    yield inner if inner in FILES else ".".join(home)


def test_no_part_imports_from_a_later_one():
    wrong = [
        (module, other)
        for module, path in FILES.items()
        for other in imported(ast.walk(ast.parse(path.read_text())))
        if rank(other) > rank(module)
    ]
    assert wrong == []


def test_no_modules_import_each_other():
    graph = {m: set(imported(ast.parse(path.read_text()).body)) for m, path in FILES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)
