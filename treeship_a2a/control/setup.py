"""`init`: making a workspace, joining a shared ledger, or moving a local one there."""

from contextlib import closing

from treeship_a2a.core.errors import WorkspaceError
from treeship_a2a.store.chain import Chain, open_ledger
from treeship_a2a.store.creation import create_workspace
from treeship_a2a.store.location import Location, read_config, write_config
from treeship_a2a.store.sqlite import SqliteLedger


def initialise(location: Location, passphrase: str | None = None) -> str:
    """Returns what it did: `created`, `joined`, `moved` or `exists`."""
    if not location.config_file.exists() and create_workspace(location, passphrase):
        return "joined" if location.root else "created"
    stored, wanted = read_config(location._replace(ledger_url=None)), read_config(location)
    if stored.ledger_url == wanted.ledger_url:
        return "exists"
    with closing(open_ledger(location, wanted)) as shared:
        if stored.ledger_url is None:
            local = SqliteLedger(location.ledger_file)
            with local.handing_over() as rows:
                shared.create(rows)
                write_config(location.config_file, wanted)
            return "moved"
        try:
            Chain(location, config=wanted, ledger=shared).read_ledger()
        except WorkspaceError as error:
            raise WorkspaceError(f"that ledger is not this workspace's: {error}") from None
    write_config(location.config_file, wanted)
    return "joined"
