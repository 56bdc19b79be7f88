"""The docs, followed literally."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from stage import free_port
from support.agent import guarded_app
from support.commands import ROOT, commands, environment

import treeship_a2a

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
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


@pytest.mark.parametrize(
    "name", ["runbook.md", "tools.md", "sources.md", "halts.md", "activity.md"]
)
def test_the_commands_of_a_page_run_in_order(workspace, serve, effects, name):
    serve(guarded_app(effects))
    script = "".join(blocks(ROOT / "docs" / name, "sh"))
    done = subprocess.run(
        ["sh", "-ec", script], env={**os.environ, "PATH": PATH}, capture_output=True, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_tutorial(home):
    _install, *steps = blocks(ROOT / "docs" / "tutorial.md", "sh")
    script = "".join(steps).replace("8000", str(port := free_port()))
    # A busy machine needs longer than a reader's pauses.
    script = script.replace("sleep 5", f"until (: </dev/tcp/127.0.0.1/{port}); do sleep 0.2; done")
    script = script.replace("sleep 3", "until [ $(wc -l <~/fetched) -gt 5 ]; do sleep 0.2; done")
    done = subprocess.run(
        ["bash", "-ec", f"trap 'kill $(jobs -p) || :' EXIT\n{script}"],
        env=environment(PATH=PATH, TMPDIR=home),
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    before, after = re.findall(r"^(\d+) .*/fetched$", done.stdout, re.MULTILINE)
    counts = [done.stdout.count(text) for text in ("done: fetch page", "(do not retry)")]
    assert (before, counts, "verified: package" in done.stdout) == (after, [3, 2], True)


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
