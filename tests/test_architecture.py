"""What docs/architecture.md and docs/audit.md say about the code is true."""

import re
import runpy
from graphlib import TopologicalSorter
from typing import get_args

import grimp

from sandbox_gateway.link.events import Event, Kind
from support.sandbox import CHECKOUT

COUNT = runpy.run_path(str(CHECKOUT / ".ci/trusted_lines.py"))


def test_a_default_run_imports_under_14000_lines_and_no_tool():
    files = COUNT["imported"](["true"])
    names = {f"{file.parent.name}/{file.stem}" for file in files}
    assert {"run/supervisor", "serve/embedded", "inside/init"} <= names  # One of each process.
    assert not [file for file in files if {"sandbox_tools", "inspect"} & set(file.parts[-4:])]
    assert COUNT["lines"](files) < 14_000


def test_the_reading_list_is_under_6000_lines():
    assert 0 < COUNT["lines"](COUNT["reading_list"]()) < 6_000
    assert all(file.exists() for file in COUNT["reading_list"](1))


def test_no_modules_form_a_cycle():
    """The contracts compare siblings, so they miss a cycle through a package's own `__init__`."""
    graph = grimp.build_graph(*COUNT["PACKAGES"], cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_the_logs_page_lists_every_field_and_kind():
    section = (CHECKOUT / "docs/audit.md").read_text().split("## Fields")[1].split("\n## ")[0]
    fields, kinds = (
        {name for cell in re.findall(r"(?m)^\|(.*?)\|", table) for name in cell.split("`")[1::2]}
        for table in section.split("| `kind` | About |")
    )
    assert fields == set(Event.__annotations__)
    assert kinds == set(get_args(Kind))
