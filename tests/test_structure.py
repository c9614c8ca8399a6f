"""The layers, the one home of JAX's unstable names, and the public docstrings."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest

import jaxmlr

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "jaxmlr").rglob("*.py"))

# From the bottom up. A module imports only from its own part, and from those before it.
LAYERS = [
    "_jax",
    "_inputs",
    "_backends",
    "_moments",
    "_solve",
    "_transforms",
    "_results",
    "_loss",
    "_fit",
    "_inference",
    "_descent",
    "_ridge_cv",
    "_summary",
    "_stream",
    "_old_pickles",
    "__init__",
    "__main__",
    "sklearn",
]
UNSTABLE = re.compile(
    r"\bjax\.(_src|core|experimental|extend|interpreters|custom_batching|custom_derivatives|lib)\b|\bjaxlib\b"
)


def layer_of(path):
    return path.relative_to(ROOT / "jaxmlr").parts[0].removesuffix(".py")


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this test"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_from_above(source, layer):
    parts = [[*name.split("."), ""][1] for name in imported_names(source) if name.split(".")[0] == "jaxmlr"]
    return [part for part in parts if LAYERS.index(part if part in LAYERS else "__init__") > LAYERS.index(layer)]


def unstable_names(source):
    return [name for name in (*imported_names(source), source) if UNSTABLE.search(name)]


def test_imports_go_down_the_layers():
    assert imports_from_above("def f():\n    from jaxmlr._fit import fit\n    import jaxmlr", "_solve") == ["_fit", ""]
    for path in SOURCES:
        assert not imports_from_above(path.read_text(encoding="utf-8"), layer_of(path)), path


def test_one_module_names_what_is_unstable_in_jax():
    assert unstable_names("from jax import core") and unstable_names("jax.core.Tracer")
    naming = [path.name for path in SOURCES if unstable_names(path.read_text(encoding="utf-8"))]
    assert naming == ["unstable.py"]


def test_only_the_back_ends_ask_which_hardware_it_is():
    asking = {layer_of(path) for path in SOURCES if "machine.platform" in path.read_text(encoding="utf-8")}
    assert asking == {"_backends"}


def test_the_map_in_contributing_is_the_folder_tree():
    tree = re.search(r"```text\njaxmlr/\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8"), re.DOTALL)
    listed = set(re.findall(r"\b\w+\.py\b|\b\w+/(?=\s)", tree[1]))
    files = {path.name for path in SOURCES} - {"__init__.py"}
    assert listed == files | {f"{path.parent.name}/" for path in SOURCES} - {"jaxmlr/"}


def public_objects():
    for name in jaxmlr.__all__:
        yield name, (value := getattr(jaxmlr, name))
        if inspect.isclass(value):
            members = ((key, getattr(value, key)) for key in vars(value) if not key.startswith("_"))
            yield from ((f"{name}.{key}", member) for key, member in members if inspect.isroutine(member))


PUBLIC = {name: value for name, value in public_objects() if inspect.getmodule(value) and "Status." not in name}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_its_arguments_and_its_result(name):
    value, text = PUBLIC[name], inspect.getdoc(PUBLIC[name])
    assert ">>>" in text
    if inspect.isroutine(value):
        signature = inspect.signature(value)
        arguments = text[text.index("Args:") :]
        assert all(re.search(rf"\b{key}\b[\w, ]*:", arguments) for key in signature.parameters if key != "self")
        assert "Returns:" in text or signature.return_annotation == "None"


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_s_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {"jaxmlr": jaxmlr}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
