"""The entry point. The hook runs on every tool call, so it never loads the command library."""

import sys

lazy from treeship_a2a.cli.main import command
lazy from treeship_a2a.integrations.hook import run_hook

_HOOK_MANAGEMENT = {"install", "uninstall", "--help", "-h"}


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["hook"] and _HOOK_MANAGEMENT.isdisjoint(arguments):
        run_hook(arguments[1:])
    command(prog_name="treeship-a2a", windows_expand_args=False)


if __name__ == "__main__":
    main()
