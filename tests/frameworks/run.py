"""Halt an agent of each framework, in an environment of its own. Name some to try only those.

python3 tests/frameworks/run.py [NAME...]
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LANGGRAPH = ["langgraph", "langchain-openai"]
#: What each needs, the framework itself first.
FRAMEWORKS = {
    "langgraph": LANGGRAPH,
    "langgraph_in_a_thread": LANGGRAPH,
    "fasta2a": ["fasta2a", "pydantic-ai-slim[openai]"],
    # It does not list this Python yet.
    "crewai": ["crewai", "--ignore-requires-python", "--prefer-binary"],
    "strands": ["strands-agents[a2a,openai]"],
    "agno": ["agno[os,a2a,openai]"],
    "adk": ["google-adk[a2a]", "litellm"],
    "agent_framework": ["agent-framework-core", "agent-framework-a2a", "agent-framework-openai"],
    "agentcore": ["bedrock-agentcore", *LANGGRAPH],
}


def try_each(names, environment):
    from frameworks.trial import trial
    from treeship_a2a.testing import temporary_workspace

    has_failed = False
    for name in names:
        package = FRAMEWORKS[name][0].partition("[")[0]
        python = environment(f".venv-{package}", "-e", ".", *FRAMEWORKS[name])
        query = f"from importlib.metadata import version; print(version({package!r}))"
        version = subprocess.check_output([python, "-c", query], text=True).strip()
        with temporary_workspace() as workspace:
            result = trial(name, workspace, workspace.path.parent, python)
        print(f"{name} {version}: {result}", flush=True)
        has_failed |= result != (True, 0, 0)
    return has_failed


def main():
    spec = importlib.util.spec_from_file_location("runner", ROOT / "tests" / "run.py")
    runner = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(runner)
    python = runner.environment(".venv-test", "-e", ".[test,lint,mcp,notify,postgres,proxy]")
    if Path(sys.prefix) != python.parent.parent:
        os.execv(python, [python, *sys.argv])
    sys.path[:1] = [str(ROOT / "tests"), str(ROOT / "samples")]
    return try_each(sys.argv[1:] or FRAMEWORKS, runner.environment)


if __name__ == "__main__":
    sys.exit(main())
