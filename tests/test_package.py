"""The package's structure, its behaviour on import, and the examples in the manual."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import ppojax

ROOT = Path(__file__).parent.parent
PACKAGE = Path(ppojax.__file__).parent
LAYERS = ["version", "extras", "core", "runtime", "batch", "analysis", "studies", "cli", "__main__"]
CORE_DEPENDENCIES = {
    "kernels": [],
    "linalg": ["kernels", "model"],
    "model": ["kernels"],
    "solvers": ["kernels", "linalg"],
    "data": ["kernels", "model"],
    "parameters": ["kernels", "linalg", "model", "data"],
    "objectives": ["kernels", "linalg", "model", "solvers", "data", "parameters"],
    "fitting": ["kernels", "linalg", "model", "solvers", "data", "parameters", "objectives"],
    "inference": ["kernels", "linalg", "model", "solvers", "data", "parameters", "objectives", "fitting"],
}
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)


def iterate_internal_imports():
    """Yield each module of the package with each name of the package that it imports, both as lists of components."""
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        module = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                package_name, *components = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package_name == "ppojax":
                    yield module, components


def find_source_files(pattern):
    """Return the package's files that match the regular expression, as relative paths."""
    paths = (path for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text()))
    return {path.relative_to(PACKAGE) for path in paths}


def test_a_layer_imports_only_lower_layers():
    for module, imported in iterate_internal_imports():
        assert LAYERS.index(imported[0]) <= LAYERS.index(module[0]), (module, imported)
        if module[0] != "core" and imported[0] == "core":
            is_exported = len(imported) <= 2 and imported[-1] not in CORE_DEPENDENCIES
            assert is_exported, f"{module} imports {imported}, which the core does not export"
        if module[0] == "core" and module[1] in CORE_DEPENDENCIES:
            assert imported[1] in [module[1], *CORE_DEPENDENCIES[module[1]]], (module, imported)


def test_only_kernels_and_runtime_depend_on_the_platform():
    paths = find_source_files(r"is_on_cpu\(|\.platform\b")
    assert {path.parent.name for path in paths} <= {"kernels", "linalg", "runtime"}


def test_only_kernels_contain_optimisation_barriers():
    paths = find_source_files(r"optimization_barrier\(|\bmaterialize\w*\(")
    assert {path.parent.name for path in paths} == {"kernels", "linalg"}


def test_only_one_module_imports_the_internals_of_jax():
    assert find_source_files(r"(from|import) jax\.(_src|extend)") == {Path("runtime/jax_compat.py")}


def test_a_progress_bar_leaks_no_semaphore():
    process = run_python(
        "import os; from ppojax.runtime.progress import make_progress_bar\n"
        "with make_progress_bar(1, 'fit', False): pass\n"
        "os._exit(0)"
    )
    assert process.returncode == 0
    assert not process.stderr


def test_importing_changes_no_setting_and_a_missing_extra_is_named():
    process = run_python(
        "import sys, jax; before = dict(jax.config.values); import ppojax, ppojax.cli\n"
        "assert all(jax.config.values[name] == value for name, value in before.items())\n"
        "assert not {'pandas', 'optax'} & set(sys.modules)\n"
        "sys.modules['formulaic'] = None; ppojax.fit"
    )
    assert "'analysis' extra" in process.stderr


def test_a_batch_uses_every_device():
    process = run_python(
        "import numpy as np, ppojax; from ppojax.batch import execution\n"
        "from ppojax.runtime.tiering import always_compile\n"
        "used_devices = set()\n"
        "run_chunk = execution.run_chunk\n"
        "def record_devices(*arguments, **options):\n"
        "    fits = run_chunk(*arguments, **options)\n"
        "    used_devices.update(fits.beta.devices())\n"
        "    return fits\n"
        "execution.run_chunk = record_devices\n"
        "x = np.c_[[0, 0, 1, 1]]\n"
        "with always_compile(): fits = ppojax.fit_batch(np.tile([0, 1, 0, 1], (50000, 1)), x, weights=[3, 1, 1, 3])\n"
        "print(len(used_devices), np.allclose(fits.beta, np.log(9)))",
        JAX_NUM_CPU_DEVICES="2",
        JAX_PLATFORMS="cpu",
    )
    assert process.stdout.split() == ["2", "True"], process.stderr


def get_heading_anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_in_the_manual_resolve(page):
    path = ROOT / page
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", path.read_text()):
        target_path = path.parent / target if target else path
        assert target_path.exists(), target
        if anchor:
            assert anchor in get_heading_anchors(target_path), f"{target}#{anchor}"


@pytest.mark.usefixtures("production_compiler")
@pytest.mark.parametrize("page", PAGES)
def test_examples_in_the_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    was_x64_enabled = jax.config.jax_enable_x64
    try:
        for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            exec(block, namespace)
    finally:
        jax.config.update("jax_enable_x64", was_x64_enabled)
