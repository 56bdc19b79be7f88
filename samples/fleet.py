"""Three stateless replicas on one throwaway PostgreSQL, halted with one command.

Needs PostgreSQL's binaries and the `postgres` extra.
"""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from a2a.client import create_client
from a2a.utils.errors import UnsupportedOperationError
from stage import ask, operator, running_agent
from throwaway_postgres import ThrowawayPostgres

from treeship_a2a.testing import temporary_workspace


async def try_each(urls: list[str]) -> None:
    print()
    for number, url in enumerate(urls, 1):
        async with await create_client(url) as client:
            try:
                print(f"replica-{number}: {await ask(client, 'work')}")
            except UnsupportedOperationError as refusal:
                print(f"replica-{number}: {refusal.message}")


def make_gate_key(file: Path) -> None:
    command = [sys.executable, "-m", "treeship_a2a", "keys", "new", "--format", "json"]
    made = json.loads(subprocess.check_output([*command, "--out", str(file)]))
    operator("keys", "add", made["public_key"], "--name", "replicas", "--role", "gate")


if __name__ == "__main__":
    with ThrowawayPostgres() as database, temporary_workspace() as workspace, ExitStack() as stack:
        os.environ["TREESHIP_A2A_LEDGER"] = database.url()
        operator("init")
        gate_key = workspace.path.with_name("gate.pem")
        make_gate_key(gate_key)
        replicas = [
            stack.enter_context(
                running_agent(
                    TREESHIP_A2A_HOME=str(workspace.path.with_name("never-created")),
                    TREESHIP_A2A_ROOT=workspace.root_key,
                    TREESHIP_A2A_KEY_FILE=str(gate_key),
                    TREESHIP_A2A_HOST=f"replica-{number}",
                )
            )
            for number in (1, 2, 3)
        ]
        asyncio.run(try_each(replicas))
        operator("halt", "*", "--reason", "incident", "--expect-hosts", "3")
        asyncio.run(try_each(replicas))
        operator("resume", "--expect-hosts", "3")
        asyncio.run(try_each(replicas))
        operator("status")
