"""An incident from start to end: served, halted, refused with a receipt, lifted, served."""

import asyncio

from a2a.client import ClientCallContext, create_client
from a2a.utils.errors import UnsupportedOperationError
from stage import ask, operator, running_agent

from treeship_a2a import verify_receipt
from treeship_a2a.testing import temporary_workspace

CRAWLER = "agent://crawler"


async def main(url: str, root_key: str) -> None:
    # A plain a2a-sdk client, which knows nothing of this package.
    naming_itself = ClientCallContext(service_parameters={"Treeship-Actor": CRAWLER})
    async with await create_client(url) as client:
        print("served:", await ask(client, "fetch page 1", naming_itself))

        operator("halt", CRAWLER, "--reason", "off-task network calls")
        try:
            await ask(client, "fetch page 2", naming_itself)
        except UnsupportedOperationError as refusal:
            print("\nrefused:", refusal.message)
            receipt = verify_receipt(refusal.data["treeship_receipt"], key=root_key)
            print(f"receipt verified offline: {receipt.id} names {receipt.payload['actor']}")
        else:
            raise SystemExit("the halt did not hold")

        operator("halt", "--lift", CRAWLER)
        print("\nserved again:", await ask(client, "fetch page 2", naming_itself))
    operator("verify")


if __name__ == "__main__":
    with temporary_workspace() as workspace, running_agent() as agent_url:
        asyncio.run(main(agent_url, workspace.root_key))
