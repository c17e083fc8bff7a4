"""What import-linter cannot say of the package's layout."""

import ast
from collections import Counter

from kernwatch import paths

MODULES = {
    str(file.relative_to(paths.PACKAGE)): ast.parse(file.read_text(encoding="utf-8"))
    for file in paths.PACKAGE.rglob("*.py")
}


def places_that_call(*names):
    """The packages, or top-level modules, with a call of a function or method of these names."""
    return {
        module.partition("/")[0]
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in names
    }


def test_one_class_name_means_one_thing():
    classes = (node for tree in MODULES.values() for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_only_the_store_runs_sql():
    assert places_that_call("execute", "executemany", "sql") == {"store"}


def test_only_the_entry_points_load_settings_print_or_exit():
    assert places_that_call("load_settings") == {"cli", "web", "library.py", "settings.py"}
    assert places_that_call("print", "exit") == {
        "cli",
        "web",
        "runner",
    }  # The last for its workers.
