"""A halt that a gate has obeyed ends only by a lift, through rollbacks and retirements."""

import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import databases
from support.clients import as_user, outcome
from support.commands import eventually
from support.ledgers import audit, sql

from treeship_a2a import TreeshipError, Workspace
from treeship_a2a.admin import keys, sessions
from treeship_a2a.core.actors import Actors
from treeship_a2a.core.receipts import Refusal, Verdict
from treeship_a2a.ledger.reader import Reader
from treeship_a2a.ledger.writer import Writer

CRAWLER = "agent://crawler"
STEPS = [
    "enrol",
    "halt",
    "halt",
    "lift",
    "retire",
    "back up",
    "roll back",
    "gate reads",
    "gate decides",
    "gate writes",
    "gate signs",
]


class History:
    """Operators who remember nothing, and one gate that lives through it all."""

    def __init__(self, directory):
        self.directory, self.signers, self.backup, self.lifted = directory, [], None, set()
        self.gate, self.unsigned = Reader(self.operator().location), []
        self.back_up()

    def operator(self, key_file=None):
        shutil.rmtree(self.directory / "halts", ignore_errors=True)  # each is on another host
        return Workspace(self.directory, key_file=key_file)

    def enrol(self):
        self.signers.append(file := self.directory / f"{len(self.signers)}.pem")
        public = keys.make_key(file, None)["public_key"]
        keys.add_key(self.operator(), public, file.stem, keys.ROLES["operator"])

    def halt(self):
        self.operator(*self.signers[-1:]).halt(f"agent://{len(self.gate.book.orders)}")

    def lift(self):
        for halt in self.operator().halts()[:1]:
            self.operator().lift(halt.id)
            self.lifted.add(halt.id)

    def retire(self):
        keys.retire_key(self.operator(), str(len(self.signers) - 1))

    def back_up(self):
        self.backup = self.operator().reader.follower.tip.seq

    def roll_back(self):
        sql(self.operator(), "DELETE FROM records WHERE seq > ?", self.backup)

    def gate_reads(self):
        self.gate.read_ledger()

    def gate_decides(self):
        self.gate_reads()
        for halt in self.gate.book.unlifted():
            case = halt, halt.actor, "claimed", Actors(claimed=(halt.actor,)), "task"
            verdict = Verdict(*case, self.gate.follower.applied, time.time())
            self.unsigned.append(Refusal(verdict, "admission", {}))

    def gate_writes(self):
        with Writer(self.gate).appending(None):
            pass

    def gate_signs(self):
        while self.unsigned:
            Writer(self.gate).sign_refusals([self.unsigned.pop()])


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(STEPS), min_size=4, max_size=14))
@example(["halt", "gate decides", "lift", "gate reads", "roll back"])
@example(["halt", "halt", "gate decides", "roll back", "gate writes", "lift"])
def test_in_any_order(tmp_path, steps):
    history, obeyed = History(Path(tempfile.mkdtemp(dir=tmp_path), "workspace")), set()
    for step in ["enrol", *steps, "gate reads", "gate writes", "gate signs"]:
        try:
            getattr(history, step.replace(" ", "_"))()
        except TreeshipError:  # as when its key has been retired, or lost
            assert not step.startswith("gate")
        standing = {halt.id for halt in history.gate.book.unlifted()}
        obeyed |= standing
        assert obeyed - history.lifted <= standing
    assert obeyed - history.lifted <= {halt.id for halt in history.operator().halts()}
    # Nobody did wrong, so `verify` may find a loss and nothing else.
    fault = audit(history.operator())["fault"]
    assert fault is None or "were lost" in str(fault)


def test_a_standby_is_promoted_and_the_signer_retired(
    postgres, shared, replica, spawn, effects, cli, stack, tmp_path
):
    public = cli.json("keys", "new", "--out", tmp_path / "ops.pem")["public_key"]
    cli("keys", "add", public, "--name", "ops", "--role", "operator")
    to_gate, to_standby = (stack.enter_context(databases.Link(postgres.port)) for _ in range(2))
    standby = stack.enter_context(databases.standby_of(postgres, to_standby.port))

    def through(port):
        return {
            "TREESHIP_A2A_LEDGER": replica["TREESHIP_A2A_LEDGER"].replace(
                str(postgres.port), str(port)
            )
        }

    url = spawn(**replica | through(to_gate.port)).url
    to_standby.is_cut = True
    cli("halt", CRAWLER, "--wait", "--key-file", tmp_path / "ops.pem")
    shutil.rmtree(shared.location.markers)
    databases.execute(standby.url(), "SELECT pg_promote()")
    promoted = through(standby.port)
    cli("keys", "retire", "ops", env=promoted)
    assert cli.json("halt", "list", env=promoted)["halts"] == []
    to_gate.to = standby.port
    to_gate.mend()
    eventually(lambda: cli.json("halt", "list", env=promoted)["halts"])
    assert outcome(url, effects, as_user("crawler")) == "halted"
    assert outcome(spawn(**replica | promoted).url, effects, as_user("crawler")) == "halted"
    cli("lift", CRAWLER, "--wait", env=promoted)
    assert outcome(url, effects, as_user("crawler")) == "served"


@pytest.mark.parametrize("retires", ["another", "itself"])
def test_a_key_with_more_orders_than_a_record_holds(workspace, cli, tmp_path, monkeypatch, retires):
    for module in (keys, sessions):
        monkeypatch.setattr(module, "MAX_DIGESTS", 3)
    public = cli.json("keys", "new", "--out", tmp_path / "busy.pem")["public_key"]
    cli("keys", "add", public, "--name", "busy", "--role", "admin")
    busy = Workspace(key_file=tmp_path / "busy.pem")
    for number in range(10):
        busy.halt(f"agent://{number}")
        if number % 2:
            busy.lift(f"agent://{number}")
    keys.rotate_key(busy) if retires == "itself" else keys.retire_key(workspace, "busy")
    assert [halt.actor[-1] for halt in Workspace().halts()] == list("02468")
    assert audit(workspace)["ok"]
    cli("session", "start")
    cli("session", "close", "--out", tmp_path / "package")
    assert cli.json("verify", tmp_path / "package")["ok"]


def test_a_gate_that_cannot_sign_still_keeps_a_lost_halt_known(
    shared, replica, spawn, effects, cli
):
    server = spawn(**replica)
    halt = cli.json("halt", CRAWLER, "--wait")["halt"]
    with databases.suspended(server.process):
        shutil.rmtree(shared.location.markers)
        sql(shared, "DELETE FROM records WHERE id = ?", halt)
        cli("keys", "retire", "replicas")
    eventually(lambda: cli.json("halt", "list")["halts"])
    assert outcome(spawn(**replica).url, effects, as_user("crawler")) == "halted"
