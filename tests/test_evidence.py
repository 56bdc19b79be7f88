"""Sealed sessions, as an auditor with one file and one key sees them."""

import json
import shutil
import subprocess
import sys
import threading
from io import BytesIO
from itertools import count
from types import SimpleNamespace

import cbor2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import COMMAND, ROOT, run
from support.ledgers import (
    audit,
    forge,
    halt_payload,
    new_key,
    own_key,
    records,
    refusals,
    refuse,
    sql,
)

from treeship_a2a import Gate, Workspace, verify_receipt
from treeship_a2a.admin.report import render_report
from treeship_a2a.admin.verify import verify_file
from treeship_a2a.cli import evidence
from treeship_a2a.core.actors import Actors
from treeship_a2a.core.ed25519 import SigningKey, format_public_key
from treeship_a2a.core.receipts import Refusal, voucher_for
from treeship_a2a.core.records import decode_record, read_records
from treeship_a2a.ledger.writer import Pen, genesis

CRAWLER = "agent://crawler"
HOSTILE = '<script>document.title="pwned"</script><img src=x onerror=alert(1)>'
FIXTURES = ROOT / "tests" / "fixtures" / "v1"


@pytest.fixture
def package(workspace, cli, tmp_path):
    """A second session, with a halt and keys from the first."""
    workspace.halt("agent://old", "private matter")
    workspace.lift("agent://old")
    workspace.halt("agent://standing")
    cli("keys", "rotate")
    cli("session", "start", "--name", "incident")
    workspace.halt(CRAWLER, HOSTILE, halted_by="ann")
    refuse(CRAWLER, 3)
    refuse("agent://standing")
    workspace.lift(CRAWLER, "fixed")
    assert cli.json("session", "close", "--out", tmp_path / "p")["package"] == str(tmp_path / "p")
    return tmp_path / "p"


def verdict(data, workspace):
    return verify_file(BytesIO(data), workspace.reader.config.root)


def test_a_package_stands_alone(workspace, package, tmp_path):
    done = run("verify", package, "--key", workspace.root_key, env={"HOME": tmp_path / "auditor"})
    assert done.returncode == 0
    story = [
        "agent://standing",
        "before this session",
        f"HALT {CRAWLER}",
        "3 refused",
        "ann",
        "LIFT",
    ]
    assert all(part in done.stdout for part in story)
    assert b"private matter" not in package.read_bytes()
    decoder = cbor2.CBORDecoder(BytesIO(package.read_bytes()))
    assert {decoder.decode().tag for _ in range(12)} == {18}


def test_the_signer_must_be_pinned(workspace, package, cli, tmp_path):
    assert cli.json("verify", package)["ok"]
    assert (
        "signer is unproven"
        in cli("verify", package, "--workspace", tmp_path / "no", code=1).stdout
    )
    other = Workspace(tmp_path / "other").root_key
    assert "another root key" in cli("verify", package, "--key", other, code=1).stdout
    cli("verify", "--key", other, code=1)


def test_changing_dropping_duplicating_or_swapping_any_record_fails(workspace, package):
    parts = list(read_records(BytesIO(package.read_bytes())))
    assert verdict(b"".join(parts), workspace)["ok"]
    tampered = {}
    for at, part in enumerate(parts):
        before, after = parts[:at], parts[at + 1 :]
        tampered["drop", at] = before + after
        tampered["cut", at] = before
        tampered["duplicate", at] = [*before, part, part, *after]
        tampered["append", at] = [*parts, part]
        tampered["add to", at] = [*before, decode_record(part).encode([b"x"]), *after]
        for offset in range(0, len(part), 13):
            changed = part[:offset] + bytes([part[offset] ^ 1]) + part[offset + 1 :]
            tampered["change", at, offset] = [*before, changed, *after]
        for other in range(at):
            swapped = list(parts)
            swapped[at], swapped[other] = parts[other], part
            tampered["swap", at, other] = swapped
    for at, extra in enumerate(records(workspace, "halt.v1")[:2]):
        tampered["smuggle", at] = [parts[0], extra.encode(), *parts[1:]]
    assert [how for how, each in tampered.items() if verdict(b"".join(each), workspace)["ok"]] == []


def test_one_signature_a_commit_is_checked_and_that_is_said(package, cli):
    quick, full = cli.json("verify", package), cli.json("verify", package, "--every-signature")
    assert quick["signatures"] == {"checked": quick["records"] - 2, "vouched_for": 2}
    assert "vouch for every byte of the other 2 refusals" in " ".join(quick["proven"])
    assert "--every-signature" in " ".join(quick["unproven"])
    assert full["signatures"] == {"checked": full["records"], "vouched_for": 0}
    assert "vouch" not in " ".join(full["proven"] + full["unproven"])


def test_no_edit_of_a_refusal_that_is_vouched_for_passes(workspace, package):
    data, first = package.read_bytes(), refusals(workspace)[0]
    start, header = data.index(first.encode()), cbor2.loads(first.protected)
    edits = [
        data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        for at in range(start, start + len(first.encode()))
    ]
    extended = first._replace(protected=cbor2.dumps({**header, 3: 0}))
    edits.append(data.replace(first.encode(), extended.encode()))
    assert {verdict(each, workspace)["fault"]["seq"] for each in edits} <= {first.seq}


@pytest.mark.parametrize("forged", ["its own refusal", "another key's refusal", "an order"])
def test_a_key_vouches_only_for_its_own_refusals(workspace, cli, forged):
    halt, root, gate_key = workspace.halt(CRAWLER), own_key(workspace), new_key()
    cli("keys", "add", format_public_key(gate_key.public), "--name", "gate", "--role", "gate")
    refusal = ("blocked.v1", {"actor": CRAWLER, "evidence_digest": halt.id})
    content = ("halt.v1", halt_payload("*")) if forged == "an order" else refusal
    record = forge(workspace, root, *content)
    unsigned = record._replace(signature=bytes(64)).encode()
    sql(workspace, "UPDATE records SET record = ? WHERE seq = ?", unsigned, record.seq)
    signer = gate_key if forged == "another key's refusal" else root
    forge(workspace, signer, *refusal, {"vouches": voucher_for([unsigned])})
    assert audit(workspace)["ok"] == (forged == "its own refusal")
    assert cli.json("verify", "--every-signature", code=1)["fault"]["seq"] == record.seq


def test_sessions_chain_and_export_again(any_workspace, cli, tmp_path):
    cli("session", "start", "--name", "one")
    any_workspace.halt(CRAWLER)
    assert cli.json("session", "status").items() >= {"name": "one", "records": 2}.items()
    assert "still open" in cli("session", "export", "one", "--out", tmp_path / "b", code=1).stderr
    closed = cli.json("session", "close", "--out", tmp_path / "a")
    any_workspace.lift(CRAWLER)
    cli("session", "export", closed["session"], "--out", tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    for bad in (tmp_path / "a", tmp_path / "no" / "folder", tmp_path, "/"):
        cli("session", "close", "--out", bad, code=1)
    assert [each["open"] for each in cli.json("session", "list")["sessions"]] == [
        False,
        False,
        True,
    ]
    assert audit(any_workspace)["ok"]


def test_closing_while_gates_refuse(any_workspace, cli, tmp_path):
    any_workspace.halt(CRAWLER)
    gate, handed_out, done = Gate(), [], threading.Event()

    def flood():
        while not done.is_set() and len(handed_out) < 9000:
            handed_out.extend(error.receipt_id for error in refuse(CRAWLER, 20, gate))

    flooder = threading.Thread(target=flood)
    flooder.start()
    for number in range(5):
        cli("session", "close", "--out", tmp_path / str(number))
    done.set()
    flooder.join()
    cli("session", "close", "--out", tmp_path / "5")
    totals = [cli.json("verify", tmp_path / str(n))["refusals"]["total"] for n in range(6)]
    assert sum(totals) == len(set(handed_out))


def test_a_refusal_decided_before_a_lift_and_written_after_a_seal(workspace, cli, tmp_path):
    workspace.halt(CRAWLER)
    gate = Gate()
    decided = gate.decide(Actors((CRAWLER,)))
    workspace.lift(CRAWLER)
    cli("session", "start")
    workspace.writer.sign_refusals([Refusal(decided, "check", {})])
    cli("session", "close", "--out", tmp_path / "p")
    events = [each["event"] for each in cli.json("verify", tmp_path / "p")["timeline"]]
    assert events == ["grant", "halt", "lift", "start", "seal"]


@pytest.mark.parametrize(
    ("payload", "meta", "fields", "complaint"),
    [
        ({"actor": "agent://other"}, {}, {}, "did not cover"),
        ({"evidence_digest": "art_" + "0" * 32}, {}, {}, "no halt before it"),
        ({}, {"applied": 4}, {}, "came after it"),
        ({}, {"applied": 3}, {}, "the lift of"),
        ({}, {"trust": "claimed", "caller": "agent://ops"}, {}, "did not cover"),
        ({}, {"work": "task"}, {}, "did not cover"),
        ({}, {}, {"timestamp": "2999-01-01T00:00:00.000Z"}, "had expired"),
        ({}, {}, {"session": "ssn_other"}, "another session"),
        ({}, {}, {"prev_order": None}, "latest order"),
        ({}, {"count": -5}, {}, "well-formed"),
        ({}, {}, {}, None),
        ({}, {"applied": 1}, {}, None),
    ],
)
def test_a_refusal_must_cite_a_halt_that_covered_it(workspace, payload, meta, fields, complaint):
    halt = workspace.halt(CRAWLER, duration="1h", exempt_agents=["ops"], scope="loops-only")
    workspace.lift(CRAWLER)
    payload = {"actor": CRAWLER, "evidence_digest": halt.id, **payload}
    meta = {"stage": "check", "applied": 2, "work": "loop", **meta}
    record = forge(workspace, own_key(workspace), "blocked.v1", payload, meta, **fields)
    fault = audit(workspace)["fault"]
    if complaint is None:
        assert fault is None
    else:
        assert (complaint in fault["problem"], fault["record"]) == (True, record.id)


@pytest.mark.parametrize("kept", ["receipt", "seal", "package"])
def test_something_kept_elsewhere_shows_a_lost_tail(workspace, cli, tmp_path, kept):
    workspace.halt(CRAWLER)
    (tmp_path / "receipt").write_text(refuse(CRAWLER)[0].receipt)
    closed = cli.json("session", "close", "--out", tmp_path / "package")
    (tmp_path / "seal").write_text(closed["seal_record"])
    cli("verify", "--against", tmp_path / kept)
    sql(workspace, "DELETE FROM records WHERE seq > 2")
    refuse(CRAWLER, 5)
    assert "cut from the end" in " ".join(cli.json("verify")["unproven"])
    assert "lost it" in cli("verify", "--against", tmp_path / kept, code=1).stdout


def test_a_long_file_is_checked_in_parallel_and_its_first_fault_named(workspace, cli, tmp_path):
    workspace.halt("*")
    refuse(CRAWLER, 4000)
    cli("session", "close", "--out", tmp_path / "p")
    assert json.loads(run("verify", tmp_path / "p", "--format=json").stdout)["records"] == 4004
    bad = refusals(workspace)[3333]
    data = (tmp_path / "p").read_bytes().replace(bad.signature, bytes(64))
    (tmp_path / "p").write_bytes(data[:-10])
    assert (
        json.loads(run("verify", tmp_path / "p", "--format=json").stdout)["fault"]["record"]
        == bad.id
    )


def test_a_slow_verification_counts_its_records_on_stderr(package, cli, monkeypatch):
    monkeypatch.setattr(evidence, "time", SimpleNamespace(monotonic=count(step=10).__next__))
    result = cli("verify", package, "--format", "json")
    assert f"checked {json.loads(result.stdout)['records']} records" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize(
    "start",
    [
        b"",
        b"\x81" * 10**6,
        b"\xd2\x84\x5b\x7f" + bytes(7),
        b"\xd2\x84\x40\xa0\x5a\x00\x30\0\0" + b"\x81" * 99,
    ],
    ids=["zeros", "nested", "huge length", "nested payload"],
)
def test_a_hostile_file_fails_clearly_under_a_memory_cap(workspace, tmp_path, start):
    with (tmp_path / "p").open("wb") as file:
        file.write(start)
        file.truncate(4 << 30)
    capped = ["sh", "-c", 'ulimit -v 400000; exec "$@"', "sh", *COMMAND, "verify", tmp_path / "p"]
    done = subprocess.run(capped, capture_output=True, text=True, timeout=60, check=False)
    (tmp_path / "p").unlink()
    assert (done.returncode, done.stderr, done.stdout[:12]) == (1, "", "NOT VERIFIED")


STORED = (FIXTURES / "package.cbor").read_bytes()
edits = st.tuples(st.integers(0, len(STORED)), st.integers(0, 9), st.binary(max_size=9))


@settings(max_examples=400)
@given(st.lists(edits, min_size=1, max_size=3))
def test_fuzzed_bytes_fail_without_a_crash(changes):
    data = STORED
    for at, removed, added in changes:
        data = data[:at] + added + data[at + removed :]
    root = decode_record(next(read_records(BytesIO(STORED)))).payload["public_key"]
    assert verify_file(BytesIO(data), root)["ok"] == (data == STORED)


names = "action actor halt public_key rights name key_id orders evidence_digest scope expires_at "
names += "exempt by source stage trust work applied count caller executor head context reason"
words = st.sampled_from(["halt", "lift", "grant", "retire", "seal", "start", "recover", "*", "x"])
odd = words | st.none() | st.integers(-2, 2**60) | st.floats() | st.binary(max_size=33)
odd_maps = st.dictionaries(st.sampled_from(names.split()), odd | st.lists(odd, max_size=2))
kinds = st.sampled_from(["halt.v1", "blocked.v1", "key.v1", "session.v1", "other"])


@settings(max_examples=400)
@given(st.lists(st.tuples(kinds, words, odd_maps, odd_maps), max_size=3))
def test_fuzzed_fields_under_a_good_signature_crash_nothing(entries):
    key = SigningKey(bytes(32))
    first = genesis(key, "wsp")
    pen, start = Pen(key, "wsp"), decode_record(first[-1].record)
    pen.seq, pen.head, pen.prev_order, pen.session = 1, start.digest, start.digest, start.session
    halt = pen.add("halt.v1", halt_payload("*"), {})
    data = b"".join(row.record for row in first) + halt.encode()
    for kind, action, payload, meta in entries:
        fields = {"action": action, "actor": CRAWLER, "evidence_digest": halt.id, **payload}
        data += pen.add(kind, fields, meta).encode()
    outcome = verify_file(BytesIO(data), key.public)
    assert json.loads(json.dumps(outcome))["fault"]
    assert "NOT VERIFIED" in render_report(outcome)


def test_the_report_in_a_browser(package, cli, tmp_path, request):
    cli("report", package, "--out", tmp_path / "report.html")
    (tmp_path / "cut").write_bytes(package.read_bytes()[:-1])
    cli("report", tmp_path / "cut", "--out", tmp_path / "cut.html", code=1)
    page, requested = request.getfixturevalue("browser").new_page(), []
    page.on("request", lambda each: requested.append(each.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text(".verdict").startswith("verified: package")
    assert HOSTILE in page.inner_text("#timeline")
    assert (page.locator("script, img").count(), len(requested)) == (0, 1)
    assert page.locator("#plot rect").count() >= 1
    cells = page.locator("#refused tbody tr").first.locator("td").all_inner_texts()
    assert (cells[:3], cells[-1]) == ([CRAWLER, "authenticated", "check"], "3")
    page.goto((tmp_path / "cut.html").as_uri())
    assert page.inner_text(".verdict").startswith("NOT VERIFIED")


def test_a_report_is_not_mistaken_for_the_evidence(package, cli, tmp_path):
    cli("report", package, "--out", tmp_path / "report.html")
    assert "neither a package" in cli("verify", tmp_path / "report.html", code=1).stdout


def test_what_version_1_wrote_still_opens(tmp_path, cli):
    root = (FIXTURES / "root.txt").read_text()
    receipt = verify_receipt((FIXTURES / "receipt.txt").read_text(), root)
    assert receipt.payload["actor"] == "agent://acme/crawler"
    assert cli.json("verify", FIXTURES / "package.cbor", "--key", root)["refusals"]["total"] == 2

    workspace = Workspace(shutil.copytree(FIXTURES / "workspace", tmp_path / "old"))
    (halt,) = workspace.halts()
    assert (halt.actor, halt.exempt) == ("agent://acme/*", {"agent://acme/pager"})
    assert cli.json("verify", "--workspace", workspace.path, "--against", FIXTURES / "receipt.txt")[
        "ok"
    ]
    assert refuse("agent://acme/a", 1, Gate(workspace))[0].halt == halt.id
    workspace.lift(halt.actor)
    assert audit(workspace)["ok"]
