"""Real frameworks against a fake model. tests/frameworks/run.py tries the heavier ones."""

import sys

import pytest
from frameworks.trial import trial


@pytest.mark.parametrize("framework", ["langgraph", "langgraph_in_a_thread", "fasta2a"])
def test_no_model_or_tool_is_called_after_a_halt(workspace, effects, framework):
    assert trial(framework, workspace, effects, sys.executable) == (True, 0, 0)
