"""An MCP server's tools as ordinary tools, over stdio or streamable HTTP."""

from handrail.errors import needs_extra

with needs_extra("mcp", "an MCP server"):
    from handrail.integrations.mcp.server import McpServer

__all__ = ["McpServer"]
