"""The incident console: a page and a JSON API over the calls that the command makes."""

from treeship_a2a.console.app import create_app

__all__ = ["create_app"]
