"""The same agent in each framework: a model that calls a tool, which runs a shell, for ever.

Each function returns the framework's A2A app as its docs build it. `make_app` adds the one line.
"""

import asyncio
import os
import subprocess

from treeship_a2a import HaltMiddleware

MODEL = {"base_url": os.environ["MODEL_URL"] + "/v1", "api_key": "none"}
PROMPT, STEPS = "Keep working.", 10_000


def work(step: str) -> str:
    """Do one step of the work.

    Args:
        step: Its name.
    """
    script = 'for i in 1 2 3 4 5 6 7 8 9; do printf x >> "$EFFECTS/tool"; sleep 0.03; done'
    subprocess.run(["sh", "-c", script], check=False)
    return f"{step} is done"


def behind_the_sdk(run):
    from starlette.applications import Starlette
    from support.agent import Worker, make_handler, make_routes

    class Executor(Worker):
        async def go(self, *_):
            await run()

    return Starlette(routes=make_routes(make_handler(None, Executor(os.environ["EFFECTS"]))))


def graph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    model = ChatOpenAI(model="fake", **MODEL).bind_tools([work])
    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"][-2:])]})
    builder.add_node("tools", ToolNode([work]))
    for edge in ((START, "model"), ("model", "tools"), ("tools", "model")):
        builder.add_edge(*edge)
    return builder.compile().with_config(recursion_limit=STEPS)


def langgraph():
    compiled = graph()
    return behind_the_sdk(lambda: compiled.ainvoke({"messages": [PROMPT]}))


def langgraph_in_a_thread():
    compiled = graph()
    return behind_the_sdk(lambda: asyncio.to_thread(compiled.invoke, {"messages": [PROMPT]}))


def fasta2a():
    from fasta2a.pydantic_ai import agent_to_a2a
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("fake", provider=OpenAIProvider(**MODEL))
    return agent_to_a2a(Agent(model, tools=[work]))


def crewai():
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    def kick_off():
        model, tools = LLM("openai/gpt-4o", **MODEL), [tool("work")(work)]
        agent = Agent(role="a", goal=PROMPT, backstory="a", llm=model, tools=tools, max_iter=STEPS)
        task = Task(description=PROMPT, expected_output="a", agent=agent)
        Crew(agents=[agent], tasks=[task]).kickoff()

    return behind_the_sdk(lambda: asyncio.to_thread(kick_off))


def strands():
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel
    from strands.multiagent.a2a import A2AServer

    model = OpenAIModel(client_args=MODEL, model_id="fake")
    agent = Agent(model, tools=[tool(work)], name="a", description="a", callback_handler=None)
    return A2AServer(agent).to_starlette_app()


def agno():
    from agno.agent import Agent
    from agno.models.openai import OpenAIChat
    from agno.os import AgentOS

    agent = Agent(id="a", model=OpenAIChat(id="fake", **MODEL), tools=[work], telemetry=False)
    return AgentOS(agents=[agent], a2a_interface=True, telemetry=False).get_app()


def adk():
    from google.adk.a2a.utils.agent_to_a2a import to_a2a
    from google.adk.agents import LlmAgent
    from google.adk.models.lite_llm import LiteLlm

    model = LiteLlm("openai/fake", api_base=MODEL["base_url"], api_key="none")
    return to_a2a(LlmAgent(name="a", model=model, tools=[work]))


def agent_framework():
    from agent_framework import Agent
    from agent_framework.a2a import A2AExecutor
    from agent_framework.openai import OpenAIChatCompletionClient
    from starlette.applications import Starlette
    from support.agent import make_handler, make_routes

    agent = Agent(OpenAIChatCompletionClient(model="fake", **MODEL), tools=[work])
    return Starlette(routes=make_routes(make_handler(None, A2AExecutor(agent))))


def agentcore():
    from bedrock_agentcore.runtime import build_a2a_app
    from support.agent import Worker, make_card

    compiled = graph()

    class Executor(Worker):
        async def go(self, *_):
            await compiled.ainvoke({"messages": [PROMPT]})

    return build_a2a_app(Executor(os.environ["EFFECTS"]), make_card())


def make_app():
    app = globals()[os.environ["FRAMEWORK"]]()
    app.add_middleware(HaltMiddleware)
    return app
