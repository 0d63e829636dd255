"""`help()` is enough to use each public name.

ruff checks the form of the docstrings in the files that `pyproject.toml` lists. These tests check that the list covers
the public API, and what ruff cannot: that a docstring names every parameter, even if it has no `Args:` section.
"""

import annotationlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import ppojax
from ppojax import core, studies

ROOT = Path(__file__).parent.parent
LAZY_NAMES = ["fit", "FitWarning", "Model", "Markov", "load", "pool", "transitions", "expand_grid"]


def is_own_object(value):
    return callable(value) and str(getattr(value, "__module__", None)).startswith("ppojax")


def get_exported_objects(module):
    if hasattr(module, "__all__"):
        return [getattr(module, name) for name in module.__all__]
    members = inspect.getmembers(module, inspect.isfunction)
    return [value for name, value in members if value.__module__ == module.__name__ and not name.startswith("_")]


def find_public_objects():
    """Return the exported names, the result classes that their annotations name, and the methods of all classes."""
    pending = [getattr(ppojax, name) for name in LAZY_NAMES]
    for module in (ppojax, core, studies, ppojax.plots, studies.plots):
        pending += get_exported_objects(module)
    public_objects = {}
    while pending:
        value = inspect.unwrap(pending.pop())
        if not is_own_object(value) or not (inspect.isclass(value) or inspect.isfunction(value)):
            continue
        name = f"{value.__module__}.{value.__qualname__}"
        if name in public_objects:
            continue
        public_objects[name] = value
        if inspect.isclass(value):
            members = inspect.getmembers(value, inspect.isroutine)
            pending += [getattr(method, "__func__", method) for name, method in members if not name.startswith("_")]
        else:
            pending.append(get_signature(value).return_annotation)
    return public_objects


def get_signature(function):
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


PUBLIC_OBJECTS = find_public_objects()


@pytest.mark.parametrize("name", sorted(PUBLIC_OBJECTS))
def test_a_public_docstring_names_every_parameter_and_field(name):
    value = PUBLIC_OBJECTS[name]
    docstring = inspect.getdoc(value)
    assert docstring
    if inspect.isclass(value):
        annotations = annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
        names = [name for name, annotation in annotations.items() if not annotation.startswith("ClassVar")]
    else:
        signature = get_signature(value)
        names = [name for name in signature.parameters if name not in ("self", "cls")]
        assert signature.return_annotation is None or re.search(r"Returns:|Yields:|^Return ", docstring)
    assert [name for name in names if not name.startswith("_") and not re.search(rf"\b{name}\b", docstring)] == []


def test_ruff_checks_every_file_that_defines_a_public_name():
    ignored_files = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]["lint"]["per-file-ignores"]
    (pattern,) = (pattern for pattern in ignored_files if pattern.startswith("!"))
    checked_names = set(re.findall(r"[\w/]+", pattern))
    paths = (Path(inspect.getfile(value)) for value in PUBLIC_OBJECTS.values())
    public_names = {path.relative_to(Path(ppojax.__file__).parent).with_suffix("").as_posix() for path in paths}
    assert public_names - checked_names == set()
