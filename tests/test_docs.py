"""The docs, followed literally."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.agent import guarded_app
from support.commands import ROOT, commands

import treeship_a2a

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@each_page
def test_examples_are_well_formed(page):
    for source in blocks(page, "python"):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                exec(ast.unparse(node))
    known = dict(commands())
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line)
        if program == "treeship-a2a":
            depth = 2 if tuple(words[:2]) in known else 1
            assert known[tuple(words[:depth])].make_context("example", words[depth:])


@pytest.mark.parametrize("name", ["runbook.md", "tools.md", "sources.md"])
def test_the_commands_of_a_page_run_in_order(workspace, serve, effects, name):
    serve(guarded_app(effects))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = "".join(blocks(ROOT / "docs" / name, "sh"))
    done = subprocess.run(
        ["sh", "-ec", script], env={**os.environ, "PATH": path}, capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_reference_is_complete():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    source = "".join(f.read_text(encoding="utf-8") for f in (ROOT / "treeship_a2a").rglob("*.py"))
    names = {*treeship_a2a.__all__, *re.findall(r'"(TREESHIP_\w+)"', source)}
    for path, each in commands():
        names.add(" ".join(path))
        names.update(o for parameter in each.params for o in parameter.opts if o.startswith("--"))
    assert [
        name for name in names if f"`{name}" not in reference and f" {name} " not in reference
    ] == []
