import os

_OUTSIDE = ("TREESHIP_", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_")


def isolate(directory, monkeypatch):
    """Give the process a new HOME under `directory`, and a working directory inside it."""
    home = directory / "home"
    (home / "project").mkdir(parents=True)
    for name in [name for name in os.environ if name.startswith(_OUTSIDE)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    monkeypatch.chdir(home / "project")
    return home
