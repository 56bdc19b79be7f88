"""An orchestrator fans out to two agents, is refused by one, and carries on without retrying it."""

import asyncio

from a2a.client import create_client
from stage import ask, operator, running_agent

from treeship_a2a import Halted, Unavailable, guard_client
from treeship_a2a.testing import temporary_workspace


async def delegate(name: str, url: str, root_key: str) -> str:
    async with await create_client(url) as client:
        guard_client(client, actor="agent://planner", key=root_key)
        for attempt in range(1, 4):
            try:
                return f"{name}: {await ask(client, 'summarise the report')}"
            except Unavailable:
                await asyncio.sleep(attempt)
            except Halted as halted:
                proof = "verified" if halted.verified else "unverified"
                return f"{name}: halted on attempt {attempt}, {proof} receipt {halted.receipt_id}"
    return f"{name}: unavailable"


async def main(agents: dict[str, str], root_key: str) -> None:
    answers = await asyncio.gather(*(delegate(*agent, root_key) for agent in agents.items()))
    print("", *answers, sep="\n")


if __name__ == "__main__":
    with (
        temporary_workspace() as workspace,
        running_agent(TREESHIP_ACTOR="agent://writer") as writer,
        running_agent(TREESHIP_ACTOR="agent://scraper") as scraper,
    ):
        operator("halt", "agent://scraper", "--reason", "it ignores robots.txt")
        asyncio.run(main({"writer": writer, "scraper": scraper}, workspace.root_key))
