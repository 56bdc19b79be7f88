"""Send one message to an agent: `python samples/ask.py URL ACTOR TEXT`."""

import asyncio
import sys

from a2a.client import ClientCallContext, create_client
from a2a.utils.errors import UnsupportedOperationError
from stage import ask


async def main(url: str, actor: str, text: str) -> None:
    naming_itself = ClientCallContext(service_parameters={"Treeship-Actor": actor})
    async with await create_client(url) as client:
        try:
            print(await ask(client, text, naming_itself))
        except UnsupportedOperationError as refusal:
            print(refusal.message)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
