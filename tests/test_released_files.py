"""What version 0.2.0 wrote opens whole."""

import shutil

from support.commands import ROOT

from treeship_a2a import Workspace, verify_receipt

FIXTURES = ROOT / "tests" / "fixtures" / "0.2.0"


def test_its_receipt_and_package(cli):
    root, (package,) = (FIXTURES / "root.txt").read_text(), (FIXTURES / "archive").glob("*.cbor")
    receipt = verify_receipt((FIXTURES / "receipt.txt").read_text(), root)
    assert receipt.payload["actor"] == "agent://crawler"
    report = cli.json("verify", package, "--key", root)
    assert (report["refusals"]["total"], report["activity"]["tasks"]) == (2, 2)


def test_its_workspace(cli, tmp_path):
    old = shutil.copytree(FIXTURES, tmp_path / "old")
    workspace = Workspace(old / "workspace")
    at = "--workspace", workspace.path
    assert cli.json("verify", "--archive", old / "archive", *at)["activity"]["tasks"] == 1
    assert [(halt.actor, halt.approvals) for halt in workspace.halts()] == [("agent://crawler", 2)]
    cli("lift", "agent://crawler", "--key-file", old / "second.pem", *at)
    assert workspace.halts() == []
