"""What wrong clocks, missing grants, old keys and guesses can and cannot do."""

import json
import time
from hashlib import sha256

import pytest
from support import databases
from support.agent import guarded_app
from support.clients import as_user, http, outcome, post, refusal_in
from support.commands import eventually, output_of, python
from support.databases import GRANTS, as_gate, holding
from support.ledgers import audit, forge, halt_payload, records, refuse
from support.traces import start

from treeship_a2a import verify_receipt
from treeship_a2a.admin import keys
from treeship_a2a.admin.fleet import read_gates
from treeship_a2a.admin.tokens import Tokens
from treeship_a2a.console import create_app
from treeship_a2a.core.ed25519 import format_public_key
from treeship_a2a.core.reports import encode_report
from treeship_a2a.ledger.workspace import create_key


def enrolled(workspace, file, role):
    key = create_key(file)
    keys.add_key(workspace, format_public_key(key.public), role, keys.ROLES[role])
    return key


def test_a_gate_whose_clock_has_ended_a_halt_does_not_confirm_it(workspace, spawn):
    spawn()
    with_a_slow_clock = """
        import json, time
        now = time.time
        time.time = lambda: now() - 600
        from treeship_a2a import Workspace
        from treeship_a2a.admin.status import give_halt
        print(json.dumps(give_halt(Workspace(), "*", 1.5, 0, duration="5m")["enforcement"]))
    """
    state = json.loads(output_of(python(with_a_slow_clock)))
    assert not state["confirmed"]
    assert "clock" in state["survivors"][0]["what"]


def test_a_gate_that_cannot_read_where_halts_are_posted_refuses(
    replica, database_url, spawn, effects
):
    role, replica["TREESHIP_A2A_LEDGER"] = as_gate(database_url, GRANTS.rpartition("GRANT")[0])
    url = spawn(**replica).url
    assert outcome(url, effects) == "unavailable"
    databases.execute(database_url, f"GRANT ALL ON treeship_gates TO {role}")
    eventually(lambda: outcome(url, effects) == "served")


def test_many_halts_wait_for_a_held_lock_only_once(workspace, monkeypatch):
    waits, transaction = [], workspace.reader.ledger.transaction

    def noting(*, patience, **options):
        waits.append(patience)
        return transaction(patience=patience, **options)

    monkeypatch.setattr(workspace.reader.ledger, "transaction", noting)
    with holding(workspace, "sqlite"):
        for number in range(10):
            workspace.halt(f"agent://{number}")
    assert (len(workspace.halts()), sum(waits) < 2) == (10, True)


def test_a_halt_that_its_keys_retirement_does_not_list_is_flagged(workspace, tmp_path, cli):
    key = enrolled(workspace, tmp_path / "alert.pem", "alert")
    keys.retire_key(workspace, "alert")
    late = forge(workspace, key, "halt.v1", halt_payload("*"), store=False)
    with workspace.writer.appending(None) as pen:
        pen.add("session.v1", {"action": "recover", "orders": [late.encode()]}, {})
    cli("session", "start")
    assert any(late.id in line and "retired" in line for line in audit(workspace)["unproven"])


def test_a_reason_cannot_be_guessed_from_an_id(workspace):
    workspace.lift(workspace.halt("*", "breach").actor, "over")
    assert len({order.meta["nonce"] for order in records(workspace, "halt.v1")}) == 2
    workspace.location.halt_file.write_text("breach")
    assert sha256(b"breach").hexdigest() not in refuse("agent://a")[0].halt


def test_a_whole_request_can_be_guessed_from_its_digest(workspace, serve, effects):
    workspace.halt("*")
    answer = post(serve(guarded_app(effects)), "touch a")
    receipt = verify_receipt(refusal_in(answer)["treeship_receipt"], workspace.root_key)
    assert receipt.meta["request_digest"] == "sha256:" + sha256(answer.request.content).hexdigest()


@pytest.mark.parametrize("right", ["halt", "lift"])
def test_errors_tell_a_token_nothing_that_it_may_not_view(workspace, serve, right):
    workspace.halt("agent://secret/*", "a secret reason")
    actor = "agent://SECRET/*" if right == "halt" else "agent://SECRET/a"
    token = as_user(Tokens(workspace.path).add("pager", [right]))
    answer = http.post(f"{serve(create_app())}/api/{right}", json={"actor": actor}, headers=token)
    assert (answer.status_code, "secret" in answer.text) == (409, False)


@pytest.mark.parametrize("signer", ["alert", None])
def test_a_report_by_no_gates_key_takes_no_gates_place(shared, replica, spawn, tmp_path, signer):
    key = signer and enrolled(shared, tmp_path / "alert.pem", signer)
    server = spawn(**replica)
    start(server.url, "touch", "ann")
    (row,) = eventually(lambda: shared.reader.ledger.gate_reports(60, "gate"))
    with databases.suspended(server.process, sparing=shared):
        time.sleep(0.05)
        forged = json.loads(row.report[128:]) | {"key_id": key and key.id, "pid": 4_000_000}
        shared.reader.ledger.report_gate("gate_copy", encode_report(forged, key))
        listed = [gate for each in read_gates(shared.reader) for gate in each]
    assert [gate["pid"] for gate in listed] == [server.process.pid]


def test_a_replacement_names_what_it_has_lifted(workspace, cli):
    old = workspace.halt("agent://a")
    text = cli("halt", "agent://b", "--replace", old.id).stdout
    assert f"{old.id}, the halt of agent://a" in text
