"""Turn prompts into an ordered, validated dataset of model conversations, with asyncio.

Each name is imported when it is first used, so that a program pays only for the parts that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamflow.bench import run_bench
    from streamflow.chat.explainer import Explainer
    from streamflow.chat.session import ChatSession
    from streamflow.datasets import export_dataset, inspect_dataset, merge_shards
    from streamflow.errors import AbortedError, ConfigError, ConflictError, StreamflowError
    from streamflow.flow import CancelToken, Flow
    from streamflow.jobs.environments import Environment, Lease
    from streamflow.jobs.errors import IncompleteError, RowsFailedError
    from streamflow.jobs.inputs import read_prompts
    from streamflow.jobs.opening import open_job
    from streamflow.jobs.pi import PiTracePipeline
    from streamflow.jobs.pipeline import ChatPipeline, Pipeline, as_pipeline
    from streamflow.jobs.preview import preview_job
    from streamflow.jobs.progress import JobResult, Progress
    from streamflow.jobs.prompt import InputError, Prompt
    from streamflow.jobs.rows import Outcome, Row
    from streamflow.jobs.run import run_job
    from streamflow.jobs.stages.generate import generate
    from streamflow.jobs.stages.schedule import schedule
    from streamflow.jobs.stages.validate import validate
    from streamflow.jobs.stages.write import write_ordered
    from streamflow.jobs.validators import accept, reject
    from streamflow.llm.context import RunContext
    from streamflow.llm.errors import ProviderError
    from streamflow.llm.loop import run_loop
    from streamflow.llm.messages import Record
    from streamflow.llm.model import Model, ProviderTool, Reply, Request
    from streamflow.llm.tools import Tool, ToolContext, ToolError, ToolResult, tool
    from streamflow.llm.usage import Usage
    from streamflow.providers.factory import get_model

__all__ = [
    "AbortedError",
    "CancelToken",
    "ChatPipeline",
    "ChatSession",
    "ConfigError",
    "ConflictError",
    "Environment",
    "Explainer",
    "Flow",
    "IncompleteError",
    "InputError",
    "JobResult",
    "Lease",
    "Model",
    "Outcome",
    "PiTracePipeline",
    "Pipeline",
    "Progress",
    "Prompt",
    "ProviderError",
    "ProviderTool",
    "Record",
    "Reply",
    "Request",
    "Row",
    "RowsFailedError",
    "RunContext",
    "StreamflowError",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Usage",
    "accept",
    "as_pipeline",
    "export_dataset",
    "generate",
    "get_model",
    "inspect_dataset",
    "merge_shards",
    "open_job",
    "preview_job",
    "read_prompts",
    "reject",
    "run_bench",
    "run_job",
    "run_loop",
    "schedule",
    "tool",
    "validate",
    "write_ordered",
]

_NAMES_BY_MODULE = {
    "bench": "run_bench",
    "chat.explainer": "Explainer",
    "chat.session": "ChatSession",
    "datasets": "export_dataset inspect_dataset merge_shards",
    "errors": "AbortedError ConfigError ConflictError StreamflowError",
    "flow": "CancelToken Flow",
    "jobs.environments": "Environment Lease",
    "jobs.errors": "IncompleteError RowsFailedError",
    "jobs.inputs": "read_prompts",
    "jobs.opening": "open_job",
    "jobs.pi": "PiTracePipeline",
    "jobs.pipeline": "ChatPipeline Pipeline as_pipeline",
    "jobs.preview": "preview_job",
    "jobs.progress": "JobResult Progress",
    "jobs.prompt": "InputError Prompt",
    "jobs.rows": "Outcome Row",
    "jobs.run": "run_job",
    "jobs.stages.generate": "generate",
    "jobs.stages.schedule": "schedule",
    "jobs.stages.validate": "validate",
    "jobs.stages.write": "write_ordered",
    "jobs.validators": "accept reject",
    "llm.context": "RunContext",
    "llm.errors": "ProviderError",
    "llm.loop": "run_loop",
    "llm.messages": "Record",
    "llm.model": "Model ProviderTool Reply Request",
    "llm.tools": "Tool ToolContext ToolError ToolResult tool",
    "llm.usage": "Usage",
    "providers.factory": "get_model",
}

if not TYPE_CHECKING:  # hidden, so that type checkers still report a wrong name

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                return getattr(import_module(f"streamflow.{module}"), name)
        raise AttributeError(f"module 'streamflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
