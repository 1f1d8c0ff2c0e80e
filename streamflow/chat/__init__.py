"""Conversations, the tools of MCP servers, and the Explainer."""

from streamflow.chat.explainer import (
    INSUFFICIENT_EVIDENCE,
    Evidence,
    Explanation,
    explain_payload,
    render_template,
    trim_evidence,
)
from streamflow.chat.mcp import open_mcp
from streamflow.chat.session import ApprovalNeededError
from streamflow.llm.request import estimate_tokens

__all__ = [
    "INSUFFICIENT_EVIDENCE",
    "ApprovalNeededError",
    "Evidence",
    "Explanation",
    "estimate_tokens",
    "explain_payload",
    "open_mcp",
    "render_template",
    "trim_evidence",
]
