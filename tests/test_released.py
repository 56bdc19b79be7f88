"""A rolling upgrade: the released version and this one, side by side on one ledger."""

import json

from support.clients import as_user, outcome, post
from support.commands import eventually, run
from support.ledgers import refuse

CRAWLER = "agent://crawler"


def test_old_and_new_gates_obey_old_and_new_commands(
    any_workspace, released, spawn, effects, tmp_path
):
    versions = {"old": released, "new": {}}
    urls = {name: spawn(**env, TREESHIP_A2A_HOST=name).url for name, env in versions.items()}

    def command(version, *words):
        done = run(*words, "--format", "json", env=versions[version])
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    for halter, lifter in (("old", "new"), ("new", "old")):
        for gate, url in urls.items():
            post(url, f"steps {halter}-{gate}", as_user("crawler"), returnImmediately=True)
            eventually((effects / f"{halter}-{gate}.2").exists)
        state = command(halter, "halt", CRAWLER, "--expect-hosts", 2)["enforcement"]
        assert state["tasks"]["stopped"] == 2
        for gate, url in urls.items():
            (effects / f"{halter}-{gate}.go").touch()
            assert outcome(url, effects, as_user("crawler")) == "halted"
            assert outcome(url, effects, as_user("writer")) == "served"
        refuse(CRAWLER, 20)
        assert run("hook", "--actor", CRAWLER, env=versions[lifter]).returncode == 2
        command(lifter, "halt", "--lift", CRAWLER, "--expect-hosts", 2)
        assert {outcome(url, effects, as_user("crawler")) for url in urls.values()} == {"served"}
    assert list(effects.glob("*.3")) == []

    command("new", "session", "close", "--out", tmp_path / "package")
    for version in versions:
        assert {gate["host"] for gate in command(version, "status")["gates"]} == set(versions)
        assert command(version, "verify")["refusals"]["total"] == 50
        assert command(version, "verify", tmp_path / "package")["refusals"]["total"] == 50
