"""Which package may import which, and which part of the core."""

import ast
import graphlib
import importlib.util
import sys
from pathlib import Path

import pytest

PLUGINS = ["anyangle_timm", "anyangle_detectron2", "anyangle_cli", "anyangle_annotations"]

# Each part of the core imports only those before it.
ORDER = [
    {"_checks", "_tensors", "_grafts", "_pictures", "_operations"},
    {"_structure", "_onednn", "_views"},
    {"_conv", "_dropout"},
    {"_values"},
    {"_engine", "_objects", "_hosts", "_copies", "_batches"},
    {"_recipes", "_rerouting", "_trials"},
    {"_route"},
    {"_detect"},
    {"_surgery"},
    {"_audit", "_tiling"},
    {"__init__", "extend"},
]


def imports(package, only_at_top=False):
    """By module, the qualified names that it imports."""
    root, found = Path(importlib.util.find_spec(package).origin).parent, {}
    for path in root.rglob("*.py"):
        tree, names = ast.parse(path.read_text(encoding="utf-8")), set()
        for node in tree.body if only_at_top else ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names |= {start + alias.name for alias in node.names}
        found[".".join([package, *path.relative_to(root).with_suffix("").parts])] = names
    return found


def libraries(names):
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_the_core_needs_only_torch_and_only_an_adapter_imports_its_host():
    assert libraries(set().union(*imports("anyangle", only_at_top=True).values())) == {"anyangle", "torch"}
    others = [module for module, names in imports("anyangle").items() if libraries(names) - {"anyangle", "torch"}]
    assert all(module.startswith("anyangle._hosts.") for module in others)


def test_plugins_import_what_they_should():
    assert libraries(set().union(*imports("anyangle_timm").values())) == {"anyangle", "anyangle_timm", "timm", "torch"}
    assert "anyangle_cli" not in libraries(set().union(*imports("anyangle_detectron2").values()))


@pytest.mark.parametrize("plugin", PLUGINS)
def test_plugins_import_no_private_name_of_another_package(plugin):
    ours = [name for name in set().union(*imports(plugin).values()) if name.startswith("anyangle")]
    assert any(name.startswith("anyangle.extend.") for name in ours)
    assert [name for name in ours if "._" in name and not name.startswith(f"{plugin}.")] == []


def test_the_cores_imports_run_one_way():
    level = {part: place for place, parts in enumerate(ORDER) for part in parts}
    modules = imports("anyangle")
    graph = {
        module: {other for other in modules for name in names if other in (name, name.rpartition(".")[0])}
        for module, names in modules.items()
    }
    graphlib.TopologicalSorter(graph).prepare()
    pairs = {(module.split(".")[1], other.split(".")[1]) for module, others in graph.items() for other in others}
    assert len(pairs) > 20
    assert [(part, other) for part, other in pairs if level[other] > level[part]] == []
