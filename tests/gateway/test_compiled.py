"""The compiled data path behaves as its source does."""

import ast
import tomllib

import pytest
from mypy import build, errorcodes, nodes, types
from mypy.options import Options

from support.install import build_wheel, call, copy_source, install
from support.sandbox import CHECKOUT

_PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
_LISTED = _PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]["modules"]
MODULES = {
    f"{package.partition('/')[2]}.{name.replace('/', '.')}": CHECKOUT / package / f"{name}.py"
    for package, names in _LISTED.items()
    for name in names
}
SUITES = [
    f"tests/gateway/{name}" for name in ("link", "http", "inspect", "proxy", "sandbox", "serve")
]
SUITES += ["tests/gateway/group", "tests/config", "tests/fuzz"]
DATA_PATH = [f"tests/gateway/{name}" for name in ("link", "http", "proxy", "sandbox")]
DATA_PATH += [f"tests/gateway/inspect/test_{name}.py" for name in ("credentials", "pinning")]
DATA_PATH += [f"tests/gateway/serve/test_{name}.py" for name in ("leaks", "link")]
DATA_PATH += ["tests/config/test_trie.py"]


def taken_for_granted(files):
    """Where mypy has settled whether an attribute is None, and the code asks or reads it again.

    mypy keeps what it has learnt about an attribute across calls, which can change it. mypyc
    then checks the value against that stale type, and raises where Python would go on.
    """
    options = Options()
    options.export_types = options.preserve_asts = options.warn_unreachable = True
    options.incremental = False
    options.ignore_missing_imports = options.no_site_packages = True
    options.mypy_path = [str(CHECKOUT / part) for part in ("gateway", "certs", "config")]
    options.follow_imports = "silent"
    options.enabled_error_codes = {errorcodes.TRUTHY_BOOL}
    sources = [build.BuildSource(str(path), module) for module, path in files.items()]
    result = build.build(sources, options)
    found = [error for error in result.errors if error.endswith(("[unreachable]", "[truthy-bool]"))]
    inferred = {
        (node.line, node.column, node.end_line, node.end_column, node.name): types.get_proper_type(
            it
        )
        for node, it in result.types.items()
        if isinstance(node, nodes.MemberExpr)
    }
    for path in files.values():
        tree = ast.parse(path.read_text())
        asked = {
            node.left
            for node in ast.walk(tree)
            if isinstance(node, ast.Compare) and ast.unparse(node.comparators[0]) == "None"
        }
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                place = node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
                known = inferred.get((*place, node.attr))
                if isinstance(known, types.NoneType) or (
                    node in asked and isinstance(known, types.Instance | types.TupleType)
                ):
                    found.append(f"{path}:{node.lineno}: {ast.unparse(node)} is {known}")
    return found


def test_no_compiled_module_relies_on_a_stale_type(tmp_path):
    example = tmp_path / "example.py"
    example.write_text(
        "class A:\n    b: int | None\n\n"
        "def f(a: A) -> None:\n    a.b = 1\n    f(a)\n    if a.b is not None:\n        pass\n"
    )
    found = taken_for_granted({**MODULES, "example": example})
    assert [line.partition(": ")[0] for line in found] == [f"{example}:7"], found


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "suites",
    [
        pytest.param(DATA_PATH, id="data path"),
        pytest.param(SUITES, id="all", marks=pytest.mark.long),
    ],
)
def test_the_gateways_tests_pass_on_the_compiled_wheel(tmp_path, suites):
    prefix = tmp_path / "venv"
    install(build_wheel(copy_source(tmp_path / "source"), compiled=True), prefix)
    python = prefix / "bin/python"
    show = "".join(f"import {name}; print({name}.__file__)\n" for name in MODULES)
    files = call(python, "-I", "-c", show).split()
    assert [file.rpartition(".")[2] for file in files] == ["so"] * len(MODULES)
    call(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *suites, cwd=CHECKOUT)
