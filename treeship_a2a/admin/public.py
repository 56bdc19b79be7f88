"""The `Workspace` that the package exports, which also has what the commands build on it."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from treeship_a2a.admin import archive as archiving
from treeship_a2a.admin import tasks, workspace
from treeship_a2a.admin.history import time_bound
from treeship_a2a.admin.terms import actor_filter
from treeship_a2a.core.text import parse_duration
from treeship_a2a.settings import PathArgument


class Workspace(workspace.Workspace):
    __doc__ = workspace.Workspace.__doc__

    def tasks(
        self,
        actor: str | None = None,
        *,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
    ) -> dict[str, Any]:
        """What runs now on every gate, and with `since` or `until` what ran."""
        return tasks.list_tasks(
            self.reader, actor_filter(actor), time_bound(since), time_bound(until)
        )

    def dry_run(self, actor: str, **terms: Any) -> dict[str, Any]:
        """The `tasks`, `callers` and `services` that `halt` would hit with these terms."""
        return tasks.dry_run(self.reader, actor, **terms)

    def prune(self, older_than: str | timedelta, archive: PathArgument) -> dict[str, Any]:
        """Archive the sessions sealed that long ago, and drop their refusals and activity."""
        age = (
            parse_duration(older_than)
            if isinstance(older_than, str)
            else older_than.total_seconds()
        )
        return archiving.prune(self, age, Path(archive).absolute(), lambda *_: None)
