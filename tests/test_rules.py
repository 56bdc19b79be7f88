"""Rules trip halts by themselves, and nobody can get another halted by one."""

import json
import time

import pytest
from support.agent import guarded_app
from support.clients import as_user, claiming, outcome, post
from support.commands import eventually
from support.ledgers import records
from support.traces import start
from support.watching import watching

from treeship_a2a.core.activity import Batch, Group, encode_entries
from treeship_a2a.core.actors import Actors, uris_of
from treeship_a2a.watch.rules import Rule
from treeship_a2a.watch.tripwire import Tripwire

HALTS = 'action = "halt"\nfor = "1h"\n'


@pytest.fixture
def rules(tmp_path):
    def write(*bodies, actor="agent://*", **how):
        tables = (
            f'[[rule]]\nname = "r{n}"\nactor = "{actor}"\n{body}\n' for n, body in enumerate(bodies)
        )
        (tmp_path / "rules.toml").write_text("".join(tables), **how)
        return tmp_path / "rules.toml"

    return write


def test_starts_are_counted_across_the_fleet(any_workspace, spawn, effects, cli, rules, tmp_path):
    public = cli.json("keys", "new", "--out", tmp_path / "alert")["public_key"]
    cli("keys", "add", public, "--name", "watch", "--role", "alert")
    urls = [spawn().url, spawn().url]
    file = rules(f'started = 3\nwindow = "10m"\n{HALTS}', encoding="utf-8-sig", newline="\r\n")
    with watching(file, "--key-file", tmp_path / "alert") as watch:
        for url in urls * 2:
            for headers in (as_user("ann"), claiming("agent://bob"), as_user("*")):
                post(url, "touch a", headers)
        watch.wait_for("trip", 3)
        (halt,) = any_workspace.halts()
        assert (halt.actor, halt.halted_by, bool(halt.expires_at)) == (
            "agent://ann",
            "rule:r0",
            True,
        )
        assert "started 4 tasks in 600 s, over its limit of 3" in halt.reason
        cli("lift", "agent://ann", "--wait")
    with watching(file, "--key-file", tmp_path / "alert") as watch:
        assert [outcome(urls[0], effects, as_user("ann")) for _ in range(3)] == ["served"] * 3
        time.sleep(3.5)
        assert (any_workspace.halts(), watch.told("trip")) == ([], [])
        post(urls[0], "touch a", as_user("ann"))
        eventually(any_workspace.halts)
    given = len(records(any_workspace, "halt.v1"))
    replayed = map(
        json.loads, cli("watch", file, "--replay", "--format", "json").stdout.splitlines()
    )
    assert [each["would_halt"] for each in replayed if each["would_halt"]] == ["agent://ann"] * 2
    assert len(records(any_workspace, "halt.v1")) == given


def test_a_shorter_halt_does_not_stand_in_and_a_restart_remembers(workspace, spawn, rules):
    url, file = spawn().url, rules('started = 2\nwindow = "10m"\naction = "halt"\nfor = "4s"')
    for _ in range(3):
        post(url, "touch a", as_user("ann"))
    eventually(lambda: records(workspace, "activity.v1"))
    workspace.halt("agent://ann", duration=3)
    with watching(file) as watch:
        assert watch.wait_for("trip")["halt"]
    eventually(lambda: not workspace.halts())
    post(url, "touch a", as_user("ann"))
    with watching(file, "--state", file.with_name("other.db")) as watch:
        time.sleep(3.5)
        assert watch.told("trip") == []


def test_a_replay_forgets_the_tasks_of_a_killed_gate(workspace, spawn, rules, cli):
    killed, other = spawn(), spawn()
    start(killed.url, "steps", "a", "ann")
    eventually(lambda: records(workspace, "activity.v1"))
    killed.process.kill()
    start(other.url, "steps", "b", "ann")
    eventually(lambda: len(records(workspace, "activity.v1")) > 1)
    assert "0 trips" in cli("watch", rules("running = 1"), "--replay").stderr


def fed(wire, *names):
    for number, name in enumerate(names):
        entries = encode_entries([(str(number), None, [], 1000, None, None)])
        group = Group(Actors(uris_of(name)), "task", None, False, 1, entries)
        wire.take(Batch("gate", "host", number, False, [group], {}, {}, 0))
    return [trip.target for trip in wire.trips(2)]


def test_a_spelling_of_anothers_name_is_not_halted():
    def targets(*names):
        return fed(Tripwire(Rule("r", "agent://*", "started", 1, 60, 60)), *names)

    assert targets("ANN", "ANN") == ["agent://ANN"]
    assert (
        targets("ann", "ANN", "ANN") == targets("ann/", "ann/") == targets("%61", "%61") == [None]
    )


def test_the_lift_of_a_prefix_counts_afresh():
    wire = Tripwire(Rule("r", "agent://*", "started", 1, 60, 60))
    wire.count_afresh("agent://p/*", 1.5)
    assert fed(wire, "p/a", "p/a", "q/a", "q/a") == ["agent://q/a"]


def test_running_and_age(workspace, serve, effects, rules):
    url = serve(guarded_app(effects))
    with watching(rules("running = 1", f'age = "5s"\n{HALTS}')) as watch:
        old = [start(url, "steps", "a", "ann"), start(url, "steps", "b", "ann")]
        assert "ran 2 tasks at once" in watch.wait_for("trip")["text"]
        assert workspace.halts() == []
        (effects / "b.go").touch()
        watch.wait_for("trip", 2)
        assert [halt.actor for halt in workspace.halts()] == [f"task://{old[0]}"]
    eventually((effects / f"cancel.{old[0]}").exists)
    assert outcome(url, effects, as_user("ann")) == "served"


@pytest.mark.parametrize(
    ("named", "halted"), [("agent://*", []), ("agent://shared", ["agent://shared"])]
)
def test_a_shared_agent_counts_only_where_it_is_named(named, halted):
    wire = Tripwire(Rule("r", named, "started", 2, 60, 60))
    for number in range(6):
        agents = ("agent://shared",) * (number < 3)  # the others only claim it
        actors = Actors(uris_of(f"user{number}"), ("agent://shared",), (), agents)
        group = Group(
            actors,
            "task",
            None,
            False,
            1,
            encode_entries([(str(number), None, [], 1000, None, None)]),
        )
        wire.take(Batch("gate", "host", number, False, [group], {}, {}, 0))
    assert [(trip.target, "3 tasks" in trip.figures) for trip in wire.trips(2)] == [
        (each, True) for each in halted
    ]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("started = 3", "`window` is missing"),
        ('started = 3\nwindow = "99999999d"', "`window` is wrong"),
        ('running = "3"', "`running` is wrong"),
        ('age = "soon"', "`age` is wrong"),
        ("runing = 3", "`runing` is not one of"),
        ('running = 1\nage = "1s"', "it needs exactly one of"),
        ('running = 1\naction = "halt"', "`for` is missing"),
        ('running = 1\nfor = "1h"', "`for` goes only with"),
    ],
)
def test_a_mistake_names_its_rule_and_field(workspace, cli, rules, body, cause):
    assert f"rule 'r1': {cause}" in cli("watch", rules("running = 1", body), code=1).stderr


def test_a_key_that_cannot_halt_is_refused_at_the_start(workspace, cli, rules, tmp_path):
    cli("keys", "new", "--out", tmp_path / "stranger")
    words = ["watch", rules(f"running = 1\n{HALTS}"), "--key-file", tmp_path / "stranger"]
    assert "not enrolled" in cli(*words, code=1).stderr
