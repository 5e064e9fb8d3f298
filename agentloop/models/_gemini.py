"""Google's Gemini API."""

from urllib.parse import quote

import attrs

from ._http_model import HTTPModel


@attrs.frozen(cache_hash=True)
class Gemini(HTTPModel):
    """A model on Google's Gemini API. Options not listed here are as for `OpenAIChat`.

    It is a frozen value that holds no connection, so any number of turns may share it.
    A block or a safety finish is a `"refusal"`, whose reason is in a `ProviderPart`.

    Attributes:
        name: Such as `"gemini-2.5-flash"`, with or without `models/`.
        base_url: The API's root, without its version. By default `GOOGLE_GEMINI_BASE_URL`, or
            else Google's.
        api_key: By default `GOOGLE_API_KEY` or `GEMINI_API_KEY`, which are never sent to a
            `base_url=` argument.
        reasoning_effort: Sent as the nearest thinking level, or before Gemini 3 as a budget.
            Any but `"none"` also asks for summaries of the model's thoughts.
        extra_body: Merged over the request; `None` removes a field. `generationConfig` and
            `toolConfig` are merged field by field, and `tools` are added to the agent's.
    """

    _format = "gemini"
    _default_provider = "gemini"

    def _path(self) -> str:
        collection = "tunedModels" if self.name.startswith("tunedModels/") else "models"
        name = quote(self.name.removeprefix(f"{collection}/"), safe="", errors="replace")
        return f"v1beta/{collection}/{name}:streamGenerateContent?alt=sse"

    def _headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}
