import ast
import graphlib
from pathlib import Path

import checkpoints_convert

PACKAGE = Path(checkpoints_convert.__file__).parent
ORDER = ["errors", "files", "spec", "checkpoint", "families", "tokenizers", "formats", "load", "__init__"]


def imports_of(path):
    """The modules of the package that a file imports, each as the parts of its path."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGE.name):
            parts = tuple(node.module.split(".")[1:])
            for name in (alias.name for alias in node.names):
                if PACKAGE.joinpath(*parts, f"{name}.py").exists():
                    yield (*parts, name)
                else:
                    yield (*parts, "__init__") if PACKAGE.joinpath(*parts).is_dir() else parts


def test_imports_run_one_way_between_files_and_between_folders():
    order = graphlib.TopologicalSorter()
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts
        for other in imports_of(path):
            assert ORDER.index(other[0]) <= ORDER.index(own[0]), path
            depth = next(depth for depth in range(1, 9) if own[:depth] != other[:depth])
            order.add(own[:depth], other[:depth])
    order.prepare()


def test_qjax_takes_only_the_public_names():
    for path in (PACKAGE.parent / "qjax").rglob("*.py"):
        assert f"{PACKAGE.name}." not in path.read_text(), path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == PACKAGE.name:
                assert {alias.name for alias in node.names} <= {*checkpoints_convert.__all__}, path
