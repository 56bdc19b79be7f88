"""Mirroring a halt of everyone in Demerzel's marker."""

import time

from treeship_a2a.core.actors import EVERYONE
from treeship_a2a.core.halts import Halt, HaltSet
from treeship_a2a.errors import InvalidInput, WorkspaceError
from treeship_a2a.gate.snapshot import Sources
from treeship_a2a.sources.demerzel import DEMERZEL, check_reason, write_marker


def falls_short_of(sources: Sources, wanted: Halt) -> bool:
    if wanted.actor != EVERYONE:
        raise InvalidInput("Demerzel's marker stops everyone, so it goes only with '*'")
    check_reason(wanted.reason)
    return not any(
        halt.reaches_as_far_as(wanted._replace(approvals=1)) for halt in _marked(sources)
    )


def write(sources: Sources, wanted: Halt, halt_id: str, links: dict[str, str | None]) -> None:
    # There is one marker, so the new one must also stop all that the old one did.
    for earlier in _marked(sources):
        wanted = wanted.widened_by(earlier)
    try:
        write_marker(wanted, **links)
    except WorkspaceError as error:
        raise WorkspaceError(f"the halt {halt_id} stands, but {error}") from None


def _marked(sources: Sources) -> list[Halt]:
    markers = [source for source in sources.files if source.name == DEMERZEL]
    halts = [halt for each in markers if sources.poll(each) for halt in each.reading.halts]
    return HaltSet(halts).standing(time.time())
