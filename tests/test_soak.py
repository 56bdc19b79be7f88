import sys

import pytest
from support.soak import soak


@pytest.mark.skipif(sys.platform != "linux", reason="the full disk is a Linux size limit")
def test_a_quick_soak(workspace, effects):
    counts = soak(workspace, effects, seed=1, rounds=1, workers=2)
    assert counts["admitted inside a halt"] == 0
    assert counts["receipts not stored"] == 0
    assert counts["chain faults"] == 0
    assert counts["loss reported"]
    assert min(counts[name] for name in ("served", "unavailable", "receipts handed out")) > 0
    assert counts["halted"] > counts["receipts handed out"]  # the faults did bite
