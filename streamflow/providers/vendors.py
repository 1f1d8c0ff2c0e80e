"""The vendors behind the prefixes. A compatible vendor is one more row."""

from typing import Literal

from msgspec import Struct

from streamflow.wire.codec import Dialect

Api = Literal["chat", "responses", "messages"]


class Vendor(Struct, frozen=True):
    """`url` follows the value of `url_env`, for a vendor at which each customer has an address of their own."""

    url: str = ""
    key_env: str | None = None
    dialect: Dialect = Dialect()
    api: Api = "chat"
    key_header: str = "Authorization"
    key_optional: bool = False
    url_env: str | None = None


_OPENAI = Dialect(max_tokens_field="max_completion_tokens")
_GATEWAY = Dialect(nested_effort=True)

VENDORS = {
    "openai": Vendor("https://api.openai.com/v1", "OPENAI_API_KEY", _OPENAI),
    "anthropic": Vendor("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", api="messages", key_header="x-api-key"),
    "openrouter": Vendor("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", _GATEWAY),
    "vercel": Vendor("https://ai-gateway.vercel.sh/v1", "AI_GATEWAY_API_KEY", _GATEWAY),
    "azure": Vendor(
        "/openai/v1", "AZURE_OPENAI_API_KEY", _OPENAI, key_header="api-key", url_env="AZURE_OPENAI_ENDPOINT"
    ),
    "gemini": Vendor(
        "https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", Dialect(needs_signature=True)
    ),
    "deepseek": Vendor(
        "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", Dialect(json_schema=False, needs_reasoning=True)
    ),
    "mistral": Vendor(
        "https://api.mistral.ai/v1", "MISTRAL_API_KEY", Dialect(stream_options=False, short_call_ids=True)
    ),
    "groq": Vendor("https://api.groq.com/openai/v1", "GROQ_API_KEY", _OPENAI),
    "ollama": Vendor("http://localhost:11434/v1"),
    "vllm": Vendor("http://localhost:8000/v1", "VLLM_API_KEY", key_optional=True),
    "llamacpp": Vendor(
        "http://localhost:8080/v1", "LLAMA_API_KEY", Dialect(schema_in_chat_only=True), key_optional=True
    ),
}
