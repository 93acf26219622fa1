"""Imports run one way: among the packages, among the parts of each, and among files. Those inside functions count."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import pallas_kernels

REPOSITORY = Path(__file__).resolve().parent.parent
# Each package and part may import only those before it.
ORDER = {
    "pallas_kernels": "target arrays gpu block_fp8 linear experts attention recurrent trials __init__",
    "checkpoints_convert": "errors files spec checkpoint families tokenizers formats load __init__",
    "qjax": "checks text sampling model weights calibration drafting compiling trials transforms engine summary llm "
    "loading evaluation lora testing __init__ bench lm_eval server cli __main__",
}

FILES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts): path
    for package in ORDER
    for path in sorted((REPOSITORY / package).rglob("*.py"))
}


def file_of(module):
    return next((name for name in (module, f"{module}.__init__") if name in FILES), None)


def imports_of(file):
    """The module that each import names, and what it takes from it, if anything."""
    for node in ast.walk(ast.parse(FILES[file].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from ((file, node.module, each.name) for each in node.names)
        elif isinstance(node, ast.Import):
            yield from ((file, each.name, None) for each in node.names)


def package_of(name):
    return name.partition(".")[0]


OURS = [each for file in FILES for each in imports_of(file) if package_of(each[1]) in ORDER]
EDGES = {
    (file, file_of(f"{module}.{name}") or file_of(module))
    for file, module, name in OURS
    if package_of(module) == package_of(file)
}


def test_a_package_takes_only_the_public_names_of_those_before_it():
    def is_allowed(file, module, name):
        earlier = list(ORDER)[: list(ORDER).index(package_of(file))]
        return module in earlier and name in importlib.import_module(module).__all__

    across = [each for each in OURS if package_of(each[0]) != package_of(each[1])]
    assert across and [each for each in across if not is_allowed(*each)] == []


@pytest.mark.parametrize("package", ORDER)
def test_the_parts_of_a_package_import_only_those_before_them(package):
    order = ORDER[package].split()
    assert {file.split(".")[1] for file in FILES if package_of(file) == package} <= set(order)

    def place(file):
        return order.index(file.split(".")[1])

    backwards = {(a, b) for a, b in EDGES if package_of(a) == package and place(b) > place(a)}
    assert backwards == set()


def test_no_files_or_folders_import_each_other_in_a_circle():
    """An import counts between the two neighbours, in one folder, that hold its ends."""
    graph = graphlib.TopologicalSorter()
    for edge in EDGES:
        own, other = (tuple(file.split(".")) for file in edge)
        depth = next(depth for depth in range(1, len(own) + 1) if own[:depth] != other[:depth])
        graph.add(own[:depth], other[:depth])
    graph.prepare()  # which raises with the circle


def test_no_tile_split_or_layout_is_public():
    assert [name for name in pallas_kernels.__all__ if re.search("tile|split|layout|sm90", name, re.IGNORECASE)] == []
