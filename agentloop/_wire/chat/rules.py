"""How servers of Chat Completions differ. docs/providers.md names the source of each rule."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from ..history_cache import ANY_ID
from ..openai_rules import (
    ANY_MODEL,
    FORMAT_BESIDE_TOOLS,
    FOUR_EFFORTS,
    REASONS_ONLY_WITHOUT_TOOLS,
    THREE_EFFORTS,
)


@attrs.frozen(kw_only=True)
class Dialect:
    """One vendor's rules. The defaults suit a server that we know nothing of.

    Attributes:
        valid_id: The call ids that it takes.
        response_format: The best type of `response_format` that it can stream.
        format_beside_tools: The models that can call tools while that is set.
        shows_schema: It shows the model an output schema. Others only constrain it, or do nothing.
        takes_stream_options: If not, it sends usage unasked.
        nests_effort: The effort goes in `reasoning`.
        efforts: The nearest effort to each that it lacks.
        thinking_off: The fields that stand for the effort `"none"`, and that a forced call needs.
        tools_need_no_effort: The models that refuse tools unless the effort is `"none"`.
        reply_fields: What every reply must have, even one that another model wrote.
        first_call_fields: The same, for a reply's first call.
        takes_user_after_tool: If not, a reply must come between them.
        files: How it takes a file that is not text, an image or audio.
    """

    valid_id: re.Pattern[str] = ANY_ID
    max_tokens_field: str = "max_tokens"
    response_format: Literal["json_schema", "json_object"] | None = "json_schema"
    format_beside_tools: re.Pattern[str] | None = FORMAT_BESIDE_TOOLS
    shows_schema: bool = False
    takes_stream_options: bool = True
    nests_effort: bool = False
    efforts: Mapping[str, str] = {}
    thinking_off: Mapping[str, Any] = {}
    tools_need_no_effort: re.Pattern[str] | None = None
    reply_fields: Mapping[str, Any] = {}
    first_call_fields: Mapping[str, Any] = {}
    takes_user_after_tool: bool = True
    files: Literal["file", "document_url"] = "file"


_OPENAI = Dialect(
    valid_id=re.compile(r".{1,40}"),
    max_tokens_field="max_completion_tokens",
    format_beside_tools=ANY_MODEL,
    shows_schema=True,
    tools_need_no_effort=REASONS_ONLY_WITHOUT_TOOLS,
)
# Gemini refuses a call that has no signature; this is its documented stand-in for one.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}

UNKNOWN = Dialect()
DIALECTS = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "deepseek": Dialect(
        response_format="json_object",
        format_beside_tools=None,
        thinking_off={"thinking": {"type": "disabled"}},
        reply_fields={"reasoning_content": ""},
    ),
    "google": Dialect(format_beside_tools=None, first_call_fields={"extra_content": _UNSIGNED}),
    "groq": Dialect(response_format=None, efforts=THREE_EFFORTS),
    "mistral": Dialect(
        valid_id=re.compile(r"[A-Za-z0-9]{9}"),
        format_beside_tools=None,
        takes_stream_options=False,
        takes_user_after_tool=False,
        files="document_url",
    ),
    "ollama": Dialect(format_beside_tools=None, efforts=THREE_EFFORTS),
    "openrouter": Dialect(nests_effort=True),
    "xai": Dialect(format_beside_tools=ANY_MODEL, efforts=FOUR_EFFORTS),
}
