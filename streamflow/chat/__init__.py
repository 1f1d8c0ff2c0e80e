"""Conversations, MCP tools and the Explainer."""
