"""JSON as editors allow it in settings files: with comments and trailing commas."""

import json
import re
from typing import Any

from .._values.errors import ConfigError

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[\xa0\u200b\ufeff])")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[}}\]])")


def _blank(match: re.Match[str]) -> str:
    """Spaces in its place, so that lines and columns stay true."""
    return match[0] if match[1] is None else re.sub(r"[^\n]", " ", match[0])


def parse_jsonc(text: str, path: str) -> Any:
    """Numbers stay as they were written. Errors quote no value, since it may be a secret."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value and key.strip("/#_ ") not in ("", "comment"):
                raise ConfigError(
                    f"{path} has the key {key!r} twice in one object.",
                    next_action="Rename or remove one of them.",
                )
        return found

    plain = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    try:
        return json.loads(
            plain,
            object_pairs_hook=refuse_repeats,
            parse_int=str,
            parse_float=str,
            parse_constant=str,
        )
    except json.JSONDecodeError as error:
        if plain[error.pos : error.pos + 1] in tuple("'\u2018\u2019\u201c\u201d"):
            remedy = 'Use straight double quotes (").'
        elif plain.startswith("```", error.pos):
            remedy = "Remove the ``` lines that were copied with it."
        elif "escape" in error.msg:
            remedy = "Double each backslash, or write the path with /."
        else:
            remedy = "Look for a missing comma, quote or bracket there or just before."
        problem = error.msg.removesuffix(" at")
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno} is not valid JSON: {problem}.",
            next_action=remedy,
        ) from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.", next_action="Check the path.") from None
