"""The HALT file, Demerzel's marker and a repository's loop stop."""

import asyncio
import json
import re
import time

import jsonschema
import pytest
from support.agent import guarded_app
from support.clients import outcome, post
from support.commands import eventually, run
from support.ledgers import audit, refusals
from support.traces import app_doing, assert_grows, assert_still, keep_marking, start

from treeship_a2a import Gate

WHOLE_SECONDS = {"type": "string", "pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$"}
MARKER_SCHEMA = {
    "required": ["schema_version", "halted_at", "reason"],
    "additionalProperties": False,
    "properties": {
        "schema_version": {"const": 1},
        "halted_at": WHOLE_SECONDS,
        "expires_at": WHOLE_SECONDS,
        "reason": {"type": "string", "minLength": 1, "maxLength": 500},
        "halted_by": {"type": "string"},
        "scope": {"enum": ["loops-only", "loops-and-batch", "global"]},
        "exempt_agents": {"type": "array", "items": {"type": "string"}},
        "links": {"propertyNames": {"enum": ["incident_url", "issue_ref"]}},
    },
}


@pytest.fixture
def marker(home):
    (home / ".demerzel").mkdir()
    return home / ".demerzel" / "HALT-ALL"


def text_of(**fields):
    base = {"schema_version": 1, "halted_at": "2026-05-16T10:00:00+02:00", "reason": "coût"}
    return json.dumps({**base, "halted_by": "ann", **fields}, indent=2, ensure_ascii=False)


def stopped_work(actor="agent://a"):
    return [work for work in ("loop", "batch", "task") if Gate(work=work).check(actor)]


@pytest.mark.parametrize("source", ["halt-file", "demerzel"])
def test_it_stops_the_next_request_and_running_tasks(
    workspace, serve, effects, marker, cli, source
):
    file = marker if source == "demerzel" else workspace.path / "HALT"
    url = serve(guarded_app(effects))
    post(url, "steps a", returnImmediately=True)
    eventually((effects / "a.2").exists)
    for _ in range(10):
        file.write_text(text_of(scope="global") if source == "demerzel" else "")
        assert outcome(url, effects) == "halted"
        eventually(lambda: any(each.meta["stage"] == "running" for each in refusals(workspace)))
        (row,) = cli.json("halt", "list")["halts"]
        file.unlink()
        assert outcome(url, effects) == "served"
    assert (row["source"], row["signed"], row["honoured"]) == (source, False, True)
    assert {(r.meta["source"], r.meta["unsigned"]) for r in refusals(workspace)} == {(source, True)}
    assert f"{source} (unsigned), attested" in " ".join(audit(workspace)["unproven"])


@pytest.mark.parametrize("lost", ["key.pem", "ledger.db", "workspace.json"])
def test_the_halt_file_needs_no_key_or_ledger(workspace, serve, effects, lost):
    (workspace.path / lost).unlink()
    url = serve(guarded_app(effects, strict=False))
    assert outcome(url, effects) == "served"
    (workspace.path / "HALT").touch()
    assert outcome(url, effects) == "halted"
    assert run("hook", env={"TREESHIP_STRICT": 0}).returncode == 2


def test_a_check_sees_the_halt_file_a_millisecond_later(workspace):
    gate, file = Gate(), workspace.path / "HALT"
    for _ in range(20):
        assert gate.check("agent://a") is None
        file.touch()
        time.sleep(0.001)
        assert gate.check("agent://a")
        file.unlink()
        time.sleep(0.001)


def test_a_marker_in_a_windows_code_page_keeps_its_scope(marker):
    marker.write_bytes(text_of(scope="global").encode("cp1252"))
    assert Gate().check().warning is None


def test_resume_names_the_halt_file_and_leaves_it(workspace, cli):
    (workspace.path / "HALT").mkdir()
    workspace.halt("*")
    assert f"remove {workspace.path / 'HALT'}" in cli("resume").stdout
    assert Gate().check()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_marker_as_people_save_it(marker, encoding):
    fields = {"scope": "loops-and-batch", "expires_at": None, "exempt_agents": None, "links": None}
    marker.write_bytes(text_of(**fields).replace("\n", "\r\n").encode(encoding))
    halt = Gate(work="batch").check()
    assert (halt.reason, halt.halted_by, halt.warning) == ("coût", "ann", None)
    assert halt.issued_at == "2026-05-16T08:00:00Z"
    assert Gate().check() is None


@pytest.mark.parametrize(
    ("text", "stopped", "flagged"),
    [
        (text_of(), ["loop"], False),
        (text_of(scope=None), ["loop"], False),
        (text_of(scope="global", expires_at="2999-01-01T00:00:00-08:00"), 3, False),
        (text_of(scope="global", expires_at="2001-01-01T00:00:00+09:00"), [], False),
        (text_of(scope="global", exempt_agents=["a"]), [], False),
        (text_of(scope="global", exempt_agents=["A", "a/b"]), 3, False),
        (text_of(expires_at="2001-01-01T00:00:00"), ["loop"], True),
        (text_of(exempt_agents="a"), ["loop"], True),
        (text_of(scope="everything"), 3, True),
        (text_of(scope=""), 3, True),
        (text_of(schema_version=2, expires_at="2001-01-01T00:00:00Z"), ["loop"], True),
        ('{"scope": "global"', 3, True),
        ("[]", 3, True),
        ("", 3, True),
    ],
)
def test_its_terms_and_what_makes_no_sense(workspace, marker, cli, text, stopped, flagged):
    marker.write_text(text, encoding="utf-8")
    assert stopped_work() == (["loop", "batch", "task"] if stopped == 3 else stopped)
    assert any(row["warning"] for row in cli.json("status")["halts"]) == flagged


def test_an_unsigned_marker_cannot_exempt_from_a_signed_halt(workspace, marker):
    workspace.halt("*")
    marker.write_text(text_of(scope="global", exempt_agents=["a"]), encoding="utf-8")
    assert Gate().check("agent://a").source == "ledger"


def test_writing_and_archiving_the_marker(workspace, marker, cli):
    terms = ["--for", "2h", "--exempt-agents", "auto-optimize/qa", "--issue-ref", "T-1"]
    for _ in range(2):
        cli("halt", "*", "--demerzel", "--reason", "cost", *terms)
        written = marker.read_bytes()
        jsonschema.validate(json.loads(written), MARKER_SCHEMA)
        assert json.loads(written)["exempt_agents"] == ["auto-optimize/qa"]
        assert [row["source"] for row in cli.json("status")["halts"]] == ["ledger", "demerzel"]
        archived = marker.parent / "halts" / cli.json("resume")["archived"]
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\dZ-resumed\.json", archived.name)
        assert (archived.read_bytes(), workspace.halts()) == (written, [])
    assert len(list(archived.parent.iterdir())) == 2


def test_demerzels_own_marker_is_never_weakened_and_can_be_resumed(workspace, marker, cli):
    marker.write_text(text_of(scope="loops-and-batch"), encoding="utf-8")
    assert cli.json("halt", "--lift", "*")["archived"]
    marker.write_text(text_of(scope="loops-and-batch"), encoding="utf-8")
    cli("halt", "*", "--demerzel", "--reason", "r", "--for", "1m", "--exempt-agents", "a")
    fields = json.loads(marker.read_bytes())
    assert (fields["scope"], {"expires_at", "exempt_agents"} & set(fields)) == ("global", set())


def test_check_for_scripts(workspace, home, cli):
    assert cli("check").output == ""
    workspace.halt("agent://job", "too costly", scope="loops-and-batch", halted_by="ann")
    message = cli("check", "job", code=1).stderr
    assert all(part in message for part in ("ann", "too costly", refusals(workspace)[0].id))
    cli("check", "job", "--work", "task")
    cli("check", "--work", "batch", code=1, env={"TREESHIP_ACTOR": "agent://job"})

    (home / "project" / "state").mkdir()
    (home / "project" / "state" / ".loop-halted").touch()
    assert cli.json("check", code=1)["source"] == "loop-file"
    cli("check", "--work", "batch")
    assert {receipt.meta["stage"] for receipt in refusals(workspace)} == {"check"}
    assert audit(workspace)["ok"]


def test_a_check_that_cannot_run_exits_1(home, cli):
    assert cli("check", code=1).stderr.startswith("unavailable (retry):")
    assert "unchecked" in cli("check", env={"TREESHIP_STRICT": "0"}).stderr
    assert not (home / ".treeship-a2a").exists()


def test_a_marker_that_cannot_be_read_stops_running_tasks_only_if_it_stays(
    workspace, marker, serve, effects
):
    url = serve(app_doing(effects, lambda name: asyncio.to_thread(keep_marking, effects / name)))
    start(url, "do", "ann")
    assert_grows(effects / "ann")
    marker.write_text("")  # as a shell's rewrite begins
    assert outcome(url, effects) == "halted"
    marker.write_text(text_of())
    assert outcome(url, effects) == "served"
    assert_grows(effects / "ann")
    marker.write_text(f"```json\n{text_of(scope='global')}\n```")
    eventually(lambda: any(each.meta["stage"] == "running" for each in refusals(workspace)))
    assert_still(effects / "ann")


def test_a_link_that_leads_nowhere_halts(workspace):
    gate = Gate()
    (workspace.path / "HALT").symlink_to("nowhere")
    assert eventually(gate.check)
    assert run("hook").returncode == 2


def test_resume_archives_a_marker_that_leads_nowhere(workspace, marker, cli):
    marker.symlink_to("nowhere")
    assert Gate().check()
    cli("resume")
    assert workspace.halts() == []
