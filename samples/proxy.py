"""An agent that cannot be edited is put behind the proxy, and halted. Needs the `proxy` extra."""

import asyncio
import json
import subprocess
import sys

from a2a.client import create_client
from stage import ask, operator, running_agent

from treeship_a2a.testing import temporary_workspace


async def main(url: str) -> None:
    async with await create_client(url) as client:  # the card that it reads points at the proxy
        runaway = asyncio.create_task(ask(client, "work for ever"))
        await asyncio.sleep(1)
        operator("tasks")
        operator("halt", "agent://vendor", "--wait")
        print("\nstopped:", await runaway)


if __name__ == "__main__":
    with temporary_workspace(), running_agent("unguarded.py") as upstream:
        command = [sys.executable, "-m", "treeship_a2a", "proxy", upstream, "--port", "0"]
        command += ["--agent", "agent://vendor", "--format", "json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
            try:
                asyncio.run(main(json.loads(proxy.stdout.readline())["url"]))
            finally:
                proxy.terminate()
