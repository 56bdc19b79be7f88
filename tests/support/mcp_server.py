import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer


def make_server(effects):
    server = MCPServer("files")

    @server.tool()
    def touch(name: str) -> str:
        (Path(effects) / name).touch()
        return "done"

    return server


if __name__ == "__main__":
    make_server(sys.argv[1]).run()
