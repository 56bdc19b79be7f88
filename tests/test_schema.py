"""The PostgreSQL schema: its grants as documented, its upgrade, and databases that differ."""

import re
from uuid import uuid4

import pytest
from support.clients import outcome, post, refusal_in
from support.commands import run
from support.databases import GRANTS, IN_SCHEMA, as_gate, connect, execute
from support.ledgers import refusals, refuse

from treeship_a2a import Workspace

psycopg = pytest.importorskip("psycopg", reason="the postgres extra is not installed")

SHADOWED = """
    CREATE TEMP TABLE treeship_records AS SELECT 9223372036854775806 AS seq;
    INSERT INTO public.treeship_records
    VALUES (9223372036854775807, 'a', 'blocked.v1', 'now', NULL, NULL, NULL, 0, '')
"""


@pytest.mark.parametrize("schema", ["public", "switch"])
def test_a_replica_needs_only_mounted_secrets_and_the_documented_grants(
    request, spawn, effects, cli, tmp_path, database_url, schema
):
    if schema != "public":
        database = database_url.rpartition("/")[2]
        execute(database_url, "CREATE SCHEMA switch")
        execute(database_url, f"ALTER ROLE admin IN DATABASE {database} SET search_path = switch")
    replica = request.getfixturevalue("replica")
    if schema != "public":
        lacking = {**replica, "TREESHIP_A2A_LEDGER": as_gate(database_url)[1]}
        assert "schema switch, on which this role lacks USAGE" in run("status", env=lacking).stdout
    _, url = as_gate(database_url, GRANTS + IN_SCHEMA * (schema != "public"))
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        execute(url, "DELETE FROM treeship_records")
    replica["TREESHIP_A2A_LEDGER"] = url
    for name in ("TREESHIP_A2A_LEDGER", "TREESHIP_A2A_ROOT", "TREESHIP_A2A_KEY"):
        (tmp_path / name).write_text(replica.pop(name) + "\n")
        replica[name + "_FILE"] = tmp_path / name

    server = spawn(**replica)
    assert outcome(server.url, effects) == "served"
    (gate,) = cli.json("halt", "*", "--wait", env={"TREESHIP_A2A_LEDGER": url})["enforcement"][
        "gates"
    ]
    assert (gate["verified"], gate["can_lift"]) == (True, False)
    receipt = refusal_in(post(server.url, "touch a"))["treeship_receipt_id"]
    assert receipt == refusals(Workspace())[0].id
    assert not (tmp_path / "nowhere").exists()


def test_every_documented_grant_is_needed(shared, database_url, monkeypatch):
    role, url = as_gate(database_url)
    monkeypatch.setenv("TREESHIP_A2A_LEDGER", url)
    workspace = Workspace()

    def work_as_a_gate():
        with workspace.writer.appending("refuse") as pen:
            pen.add_refusals([({}, {}, 0)])
        workspace.reader.ledger.report_gate("gate_a", b"")
        workspace.reader.ledger.remove_gate("gate_a")

    work_as_a_gate()
    for rights, table in re.findall(r"GRANT (.*) ON (\w+)", GRANTS):
        for right in rights.split(", "):
            execute(database_url, f"REVOKE {right} ON {table} FROM {role}")
            with pytest.raises(Exception, match="permission denied"):
                work_as_a_gate()
            execute(database_url, f"GRANT {right} ON {table} TO {role}")


def test_a_temporary_table_cannot_stand_in_for_the_ledger(shared, database_url):
    with pytest.raises(psycopg.Error, match="directly follow"):
        execute(as_gate(database_url)[1], SHADOWED)


def test_the_upgrade_of_a_released_database(database_url, released, spawn, effects, cli):
    assert run("init", "--ledger", database_url, env=released).returncode == 0
    urls, (_, limited) = [spawn(**released).url, spawn().url], as_gate(database_url)

    def works():
        cli("halt", "*", "--wait")
        assert all(refusal_in(post(url, "touch a"))["treeship_receipt"] for url in urls)
        cli("resume", "--wait")
        assert {outcome(url, effects) for url in urls} == {"served"}

    works()
    assert "run `treeship-a2a init` as the role that owns" in cli("status").stdout
    execute(limited, SHADOWED)
    (advice,) = re.findall("DELETE FROM .*", cli("status").stdout)
    execute(database_url, advice)
    assert "must be owner" in cli("init", env={"TREESHIP_A2A_LEDGER": limited}).stdout
    assert [cli.json("init", "--ledger", database_url)["upgraded"] for _ in range(2)] == [
        True,
        False,
    ]
    assert "lacks an upgrade" not in cli("status").stdout
    with pytest.raises(psycopg.Error, match="directly follow"):
        execute(limited, SHADOWED)
    cli("halt", "agent://a", "--wait")


def test_a_database_in_another_encoding(postgres, released, cli):
    url = postgres.url(name := f"test_{uuid4().hex}")
    with connect(postgres.url()) as admin:
        admin.execute(f"CREATE DATABASE {name} ENCODING 'LATIN1' TEMPLATE template0")
    assert "ENCODING 'UTF8'" in cli("init", "--ledger", url, code=1).stderr
    assert run("init", "--ledger", url, env=released).returncode == 0
    cli("halt", "human://世界")
    assert refuse("human://世界")[0].receipt
    assert cli.json("verify")["ok"]
