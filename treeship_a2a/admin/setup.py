"""`init`: making a workspace, joining a shared ledger, or moving a local one there."""

from contextlib import closing, suppress

from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.errors import NoWorkspace, WorkspaceError
from treeship_a2a.ledger.creation import create_workspace
from treeship_a2a.ledger.reader import Reader
from treeship_a2a.ledger.sqlite import ledger_at
from treeship_a2a.ledger.workspace import read_config, write_config
from treeship_a2a.settings import Location


def upgrade(workspace: Workspace) -> tuple[bool, list[str]]:
    """Bring the ledger's schema up to date. Returns whether that did anything, and what is left."""
    ledger = workspace.reader.ledger
    before = ledger.shortcomings()
    try:
        ledger.upgrade()
    except WorkspaceError as error:  # most operators' roles may not
        return False, [*before, str(error)]
    return (after := ledger.shortcomings()) != before, after


def initialise(location: Location, passphrase: str | None = None) -> str:
    """Returns what it did: `created`, `joined`, `moved` or `exists`."""
    if not location.config_file.exists() and create_workspace(location, passphrase):
        return "joined" if location.root else "created"
    stored, wanted = read_config(location._replace(ledger_url=None)), read_config(location)
    if stored.ledger_url == wanted.ledger_url:
        return "exists"
    shared = Reader(location, wanted)
    with closing(shared.ledger):
        if stored.ledger_url is None:
            with ledger_at(location.ledger_file).handing_over() as rows:
                shared.ledger.create(rows)
                write_config(location.config_file, wanted)
            return "moved"
        try:
            shared.read_ledger()
        except WorkspaceError as error:
            raise WorkspaceError(f"that ledger is not this workspace's: {error}") from None
    write_config(location.config_file, wanted)
    return "joined"


def pinned_root(location: Location) -> bytes | None:
    with suppress(NoWorkspace):
        return read_config(location).root
    return None
