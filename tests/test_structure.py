"""How the package is put together."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.test_processes import CHECK, python
from tversky_kernels.core import formulas as f

PACKAGE = Path(__file__).parents[1] / "tversky_kernels"
SOURCES = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
LEVELS = {"core": 0, "backends": 1, "ops": 2}  # all else is what users call


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    edges = {
        (path.parts[0], name.split(".")[1])
        for path, source in SOURCES.items()
        for name in imports_of(source)
        if name.startswith("tversky_kernels.")
    }
    assert ("ops", "backends") in edges
    assert [edge for edge in edges if LEVELS.get(edge[0], 3) < LEVELS.get(edge[1], 3)] == []
    by_string = {path.as_posix() for path, source in SOURCES.items() if "import_module(" in source}
    assert {path for path in by_string if path.split("/")[0] in LEVELS} == {"backends/__init__.py"}


def test_private_pytorch_names_live_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _|\._is_zerotensor|ops\.mkldnn")
    assert [path.as_posix() for path, source in SOURCES.items() if private.search(source)] == ["core/torch_private.py"]


def test_numbas_internals_live_in_one_folder():
    users = {
        path.parent.as_posix()
        for path, source in SOURCES.items()
        if any(name.startswith(("numba", "llvmlite")) for name in imports_of(source))
    }
    assert users == {"backends/cpu/simd"}


def test_the_library_works_without_the_private_names():
    """PyTorch needs them itself, so they are hidden only from the library, while it looks them up."""
    code = """
import operator, torch
getter, has = operator.attrgetter, hasattr
operator.attrgetter = lambda path: getter("gone")
import builtins
builtins.hasattr = lambda thing, name: name not in ("_is_exporting_flag", "_current_level") and has(thing, name)
import tversky_kernels.core.torch_private as private
operator.attrgetter, builtins.hasattr = getter, has
assert private.onednn_linear is None and not private.is_ordinary(torch.ones(1))
"""
    uses = """
with torch.autocast("cpu"):
    print(tk.binary.similarity([1] * 301, [1] * 301).item())
check()
inputs, target = problem()[:3], torch.arange(9) % 7
got, expected = (torch.func.grad(m.cross_entropy)(*inputs, target, z_loss=0.1) for m in (tk, reference))
torch.testing.assert_close(got, expected)
"""
    assert python(code + CHECK + uses) == "301.0\n"


@pytest.mark.parametrize("changed", ["core/formulas.py", "ops/scores.py", "backends/cpu/simd/tiles.py"])
def test_the_revision_follows_the_source(tmp_path, changed):
    copy = shutil.copytree(PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__"))
    code = f"import runpy; print(runpy.run_path({str(copy / 'core' / 'revision.py')!r})['REVISION'])"
    before = subprocess.check_output([sys.executable, "-c", code])
    assert subprocess.check_output([sys.executable, "-c", code]) == before
    (copy / changed).write_text(SOURCES[Path(changed)] + "# changed\n", encoding="utf-8")
    assert subprocess.check_output([sys.executable, "-c", code]) != before


X, N = torch.ones(2), f.Numbers(1, 1, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: f.operand(X, 99, N),
        lambda: f.operand_backward(X, X, X, 99, N),
        lambda: f.operand_scalars_backward(X, X, 99),
        lambda: f.feature_term(X, X, 99),
        lambda: f.feature_term_backward(X, X, X, 99),
        lambda: f.measure([X] * 6, 99, f.IGNOREMATCH),
        lambda: f.measure([X] * 6, f.CORE, 99),
        lambda: f.measure_backward([X] * 3, [X] * 6, 99, f.IGNOREMATCH),
        lambda: f.measure_backward([X] * 3, [X] * 6, f.CORE, 99),
        lambda: f.score([X] * 3, 99, N),
        lambda: f.score_backward(X, [X] * 3, 99, N),
    ],
)
def test_an_unknown_code_is_an_error(call):
    with pytest.raises(ValueError, match="no formula has the code 99"):
        call()
