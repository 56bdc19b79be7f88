import sys

import pytest
from support.soak import MUST_BE_ZERO, Soak, soak


@pytest.mark.skipif(sys.platform != "linux", reason="the full disk is a Linux size limit")
def test_a_quick_soak(workspace, effects):
    counts = soak(Soak(workspace, effects, seed=1, workers=2), rounds=1)
    assert [counts[name] for name in MUST_BE_ZERO] == [0] * len(MUST_BE_ZERO), counts
    assert counts["loss reported"]
    happened = (
        "served",
        "unavailable",
        "receipts handed out",
        "long tasks stopped",
        "halts that watch told",
    )
    assert min(counts[name] for name in happened) > 0
    assert counts["halted"] > counts["receipts handed out"]  # the faults did bite
