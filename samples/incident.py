"""An incident: a runaway task is stopped, the next refused, and the halt lifted."""

import asyncio
from pathlib import Path

from a2a.client import ClientCallContext, create_client
from a2a.utils.errors import UnsupportedOperationError
from stage import ask, operator, running_agent

from treeship_a2a import verify_receipt
from treeship_a2a.testing import temporary_workspace

CRAWLER = "agent://crawler"


def fetches() -> int:
    return len((Path.home() / "fetched").read_text().split())


async def main(url: str, root_key: str) -> None:
    # A plain a2a-sdk client, which knows nothing of this package.
    naming_itself = ClientCallContext(service_parameters={"Treeship-Actor": CRAWLER})
    async with await create_client(url) as client:
        print("served:", await ask(client, "fetch page 1", naming_itself))

        runaway = asyncio.create_task(ask(client, "fetch every page", naming_itself))
        await asyncio.sleep(1)
        print("running away: the shell tool has made", fetches(), "fetches")

        operator("halt", CRAWLER, "--reason", "off-task network calls", "--wait")
        at_halt = fetches()
        print("\nstopped:", await runaway)
        await asyncio.sleep(0.5)
        print("fetches since the halt:", fetches() - at_halt)
        try:
            await ask(client, "fetch page 2", naming_itself)
        except UnsupportedOperationError as refusal:
            print("\nrefused:", refusal.message)
            receipt = verify_receipt(refusal.data["treeship_receipt"], key=root_key)
            print(f"receipt verified offline: {receipt.id} names {receipt.payload['actor']}")
        else:
            raise SystemExit("the halt did not hold")

        operator("lift", CRAWLER)
        print("\nserved again:", await ask(client, "fetch page 2", naming_itself))
    operator("verify")


if __name__ == "__main__":
    with temporary_workspace() as workspace, running_agent("crawler.py") as agent_url:
        asyncio.run(main(agent_url, workspace.root_key))
