import sys
import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer


def make_server(effects, **options):
    server = MCPServer("files", **options)

    @server.tool()
    def touch(name: str) -> str:
        (Path(effects) / name).touch()
        return "done"

    @server.tool()
    def mark(name: str, times: int = 1) -> str:
        for _ in range(times):
            with (Path(effects) / name).open("a") as trace:
                trace.write("x")
            time.sleep(0.01)
        return "done"

    return server


if __name__ == "__main__":
    make_server(sys.argv[1]).run()
