"""The docs, followed literally."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stage import free_port
from starlette.responses import Response
from support.agent import guarded_app
from support.clients import as_user, http, rpc_body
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
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        if program == "treeship-a2a":
            depth = 2 if tuple(words[:2]) in known else 1
            assert known[tuple(words[:depth])].make_context("example", words[depth:])


#: Leaves the commands that serve running, and keeps each other's output for the next to use.
SHELL = """
    trap 'kill $(jobs -p) 2>/dev/null || :; wait' EXIT
    treeship-a2a() {
        case "$*" in
        *--test* | *--replay*) command treeship-a2a "$@" ;;
        console* | proxy* | watch*)
            [ -z "$(jobs -p)" ] || { kill $!; wait $! || :; }
            rm -f said; env treeship-a2a "$@" >said 2>&1 &
            until [ -s said ]; do sleep 0.1; done
            grep -E '^(console for|proxying|watching)' said ;;
        *) command treeship-a2a "$@" >output; cp output last ;;
        esac
    }
    new_key() { grep -o 'ed25519:[^ ]*' last | head -1; }
"""
#: What a page takes for granted.
GIVEN = {
    "team.md": "".join(
        f"treeship-a2a keys new --out {name}.pem; "
        f"treeship-a2a keys add $(new_key) --name {name} --role {role}\n"
        for name, role in (("ann", "operator"), ("bob", "operator"), ("alert", "alert"))
    ),
    "console.md": "treeship-a2a tokens add mine --rights halt; TOKEN=$(grep -o 'tsa_.*' last)\n",
}
#: These install the project, or run its tests and benchmarks. The tutorial has its own test.
RUN_ELSEWHERE = ("README.md", "performance.md", "tutorial.md")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh") and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_commands_of_a_page_run_in_order(request, workspace, serve, effects, page):
    script = GIVEN.get(page.name, "") + "".join(blocks(page, "sh"))
    if "curl" in script and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    for command, extra in (("proxy", "aiohttp"), ("slack", "apprise")):
        if command in script:
            pytest.importorskip(extra, reason=f"{extra} is not installed")
    Path("rules.toml").write_text("".join(blocks(page, "toml")))
    agent, receiver = serve(guarded_app(effects)), serve(Response(), lifespan="off")
    stand_ins = {
        r"keys add ed25519:…": "keys add $(new_key)",
        r"ed25519:…": workspace.root_key,
        r"https://\w+\.example|http://127.0.0.1:9000": receiver,
        r"slack://\S+": receiver.replace("http", "json"),
        r"847[78]": str(free_port()),
        r"--jwks": f"--port {free_port()} --jwks",
        r"curl": "curl --fail --silent --noproxy '*'",
        r"(treeship-a2a init .*--root)": r"HOME=$PWD/second \1",
    }
    if "postgresql://" in script:
        stand_ins[r"postgresql://\S+"] = request.getfixturevalue("database_url")
    if "task://" in script:
        stand_ins[r"task://\S+"] = "task://" + start_a_conversation(agent, "support-4711")
    for pattern, stand_in in stand_ins.items():
        script = re.sub(pattern, stand_in, script)
    done = subprocess.run(
        ["bash", "-ec", SHELL + script],
        env=environment(PATH=PATH, TREESHIP_A2A_PASSPHRASE="secret"),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def start_a_conversation(url, context):
    body = rpc_body("touch a")
    body["params"]["message"]["contextId"] = context
    answer = http.post(url, json=body, headers={"A2A-Version": "1.0", **as_user("human://ann")})
    return answer.json()["result"]["task"]["id"]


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
