"""A later Starlette, FastAPI or SDK that moves what we reach into: closed, or loud."""

import pytest
from support.clients import as_user, outcome, post
from support.commands import eventually

MOVES = {
    "no_route_handle": "has no `handle`",
    "route_handle_never_called": None,
    "no_solve_dependencies": "has no `solve_dependencies`",
    "set_up_renamed": None,
    "executor_hidden": "reached no guard",
    "executor_bound_early": "reached no guard",
}


@pytest.mark.parametrize("move", MOVES)
def test_work_is_refused_and_no_coverage_is_claimed_falsely(
    workspace, spawn, effects, cli, tmp_path, move
):
    log = tmp_path / "log"
    with log.open("w") as errors:
        url = spawn(factory=f"support.moved:{move}", stderr=errors).url
    post(url, "steps a", as_user("crawler"), returnImmediately=True)
    eventually((effects / "a.2").exists)
    eventually(lambda: (MOVES[move] or "") in log.read_text())
    is_guarded = MOVES[move] != "reached no guard"
    eventually(lambda: ("running" in cli.json("status")["gates"][0]["coverage"]) == is_guarded)

    state = cli.json("halt", "*", "--exempt-agents", "ops", "--timeout", 2)["enforcement"]
    assert state["tasks"]["stopped"] == is_guarded
    assert any("admission only" in note for note in state["notes"]) != is_guarded
    assert outcome(url, effects, as_user("crawler")) == outcome(url, effects) == "halted"
    assert outcome(url, effects, as_user("ops")) == "served"
