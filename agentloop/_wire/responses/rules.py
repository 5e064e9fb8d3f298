"""How servers of the Responses API differ. docs/providers.md names the source of each rule."""

import re
from collections.abc import Mapping

import attrs

from ..openai_rules import ANY_MODEL, FORMAT_BESIDE_TOOLS, FOUR_EFFORTS, THREE_EFFORTS

VALID_ID = re.compile(r".{1,64}")
NEVER_REASONS = re.compile(r"(ft:)?(chat)?gpt-[34]")  # these refuse to be asked for reasoning

# Strict mode. The bounds on depth and size are well inside the provider's.
STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$defs", "items"),
    *("properties", "required", "additionalProperties"),
}
STRICT_REFUSED_IN_LITERALS = re.compile(r'["\\\x00-\x1f]')
STRICT_MAX_DEPTH = 5
STRICT_MAX_CHARACTERS = 5000
STRICT_MAX_LITERALS = 1000


@attrs.frozen(kw_only=True)
class Dialect:
    """One vendor's rules. The defaults suit a server that we know nothing of.

    Attributes:
        ties_reasoning: It ties reasoning to the next item by id, and refuses either one alone.
        can_encrypt: It may be asked for encrypted reasoning.
        streams_format: It can stream a reply that has an output format.
        format_beside_tools: The models that can call tools while that is set.
        efforts: The nearest effort to each that it lacks.
        forces_while_thinking: If not, a forced call needs the effort `"none"`.
        wants_calls_last: Nothing may come between calls and their results.
    """

    ties_reasoning: bool = False
    can_encrypt: bool = True
    streams_format: bool = True
    format_beside_tools: re.Pattern[str] | None = FORMAT_BESIDE_TOOLS
    efforts: Mapping[str, str] = {}
    forces_while_thinking: bool = True
    wants_calls_last: bool = False


_OPENAI = Dialect(ties_reasoning=True, format_beside_tools=ANY_MODEL)

UNKNOWN = Dialect()
DIALECTS = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "deepseek": Dialect(forces_while_thinking=False, wants_calls_last=True),
    "groq": Dialect(can_encrypt=False, streams_format=False, efforts=THREE_EFFORTS),
    "ollama": Dialect(format_beside_tools=None, efforts=THREE_EFFORTS),
    "xai": Dialect(format_beside_tools=ANY_MODEL, efforts=FOUR_EFFORTS),
}
