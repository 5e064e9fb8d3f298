"""A provider's error, in any wire format, as a `ModelError`.

Codes are trusted before statuses and statuses before wording: Gemini's passing rate limit and
OpenAI's spent credit are both a 429 that says "You exceeded your current quota".
"""

import math
import re
import time
from collections.abc import Mapping
from datetime import UTC
from typing import Any

import attrs

from .._values import json
from .._values.errors import ModelError, ModelErrorKind

_MAX_BODY = 64 * 2**10
_MAX_MESSAGE = 2000
_REQUEST_IDS = ("x-request-id", "request-id", "x-amzn-requestid")

# Codes are compared in lower case, without "_" or "-". These hold whatever the status is.
_DECISIVE_CODES: dict[ModelErrorKind, str] = {
    "quota": "insufficientquota insufficientbalance insufficientcredits billingerror "
    "billinghardlimitreached billingnotactive exceededcurrentquotaerror arrearage "
    "creditbalanceexhausted usagelimitexceeded organizationusagelimitexceeded "
    "organizationspendlimitexceeded projectspendlimitexceeded servicequotaexceededexception",
    "context_overflow": "contextlengthexceeded exceedcontextsizeerror toomanyprompttokens "
    "requesttoolarge contextwindowexceeded modelcontextwindowexceeded modelmaxprompttokensexceeded",
    "auth": "invalidapikey apikeyinvalid apikeyexpired authenticationerror unauthenticated",
    "not_found": "modelnotfound deploymentnotfound",
    "rate_limit": "throttlingexception",
    "server": "modelerrorexception modelstreamerrorexception",  # Bedrock's 424
}
# These stand in for a status, which an error inside a stream lacks.
_GENERAL_CODES: dict[ModelErrorKind, str] = {
    "rate_limit": "ratelimiterror ratelimitexceeded ratelimitreached resourceexhausted "
    "toomanyrequests modelnotreadyexception",
    "auth": "permissionerror permissiondenied accessdeniedexception",
    "not_found": "notfounderror notfound resourcenotfoundexception",
    "bad_request": "invalidrequesterror invalidargument invalidprompt badrequesterror "
    "failedprecondition contentfilter contentpolicyviolation biopolicy cyberpolicy "
    "misalignmentpolicyviolation dataresidencymismatch invalidimage invalidimageformat "
    "invalidbase64image invalidimageurl invalidimagemode imagetoolarge imagetoosmall "
    "imageparseerror imagecontentpolicyviolation imagefiletoolarge unsupportedimagemediatype "
    "emptyimagefile failedtodownloadimage imagefilenotfound validationexception",
}
_STATUSES: dict[int, ModelErrorKind] = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    405: "not_found",
    407: "auth",
    408: "server",
    409: "server",
    413: "context_overflow",
    429: "rate_limit",
    498: "server",  # Groq has no capacity
}
_OVERFLOW_WORDING = (
    r"(prompt|input|messages?) (is |are )?too long|maximum (context|prompt|model) length"
    r"|exceed.{0,40}(context (length|window|size|limit)|maximum number of tokens)"
    r"|context (length|window|size).{0,20}exceeded|reduce the length of the messages"
    r"|range of input length should be"  # DashScope
    r"|`inputs`( tokens \+ `max_new_tokens` must be| must have less than)"  # TGI
    r"|exceeded model token limit"  # Moonshot
    r"|(longer|greater|larger) than.{0,30}(context (length|window|size)|max_model_len)"  # Together
    r"|context (window exceeds|overflow)"  # MiniMax, LM Studio
    r"|(prompt|input) (length|tokens?|token count)\b.{0,40}exceed"  # Copilot, SGLang, watsonx
    r"|prompt exceeds max|exceeds.{0,20}maximum allowed input length"  # Z.ai, Poolside
    r"|too many (input |prompt )?tokens(:|\.|$)"  # Cohere, Bedrock; not "... per minute"
    r"|tokens of image and text exceed"  # Volcengine
    r"|context length is only|max_tokens must be at least 1, got -\d"  # vLLM, NVIDIA NIM
    r"|but the configured context size is"  # DS4
    r"|too many total text bytes"  # Bedrock
    r"|tokens in (the )?request.{0,20}(more than|exceed).{0,20}max"  # Z.ai, behind gateways
    r"|(input|prompt|request)\b((?!max_|output).){0,40}(more|longer|greater|larger) than.{0,30}"
    r"(max\w* (allowed |input |number of )*tokens|token limit|input length)(?!.{0,20} per )"
    r"|(input|prompt|request|message|total) tokens\b.{0,30}exceed(?!.{0,60} per )"
    r"|too large for model with \d+ maximum"  # Mistral
)
# The server could not accept what the model wrote. Gateways pass on the words without the code.
_REJECTED_WORDING = (
    r"tool_use_failed|output_parse_failed|json_validate_failed"  # Groq
    r"|tool call validation failed|failed to call a function"
    r"|error parsing tool call"  # Ollama
    r"|malformed_function_call"  # Gemini
    r"|invalid sequence as part of tooluse"  # Nova
)
# For the providers that give these no code of their own, only a plain "bad request".
_WORDING: dict[ModelErrorKind, str] = {
    "context_overflow": _OVERFLOW_WORDING,
    "auth": r"(incorrect|invalid) api[ -]?key|api[ -]?key (is )?(not valid|invalid|expired)",
    "quota": r"credit balance is too low|insufficient (balance|credits)"
    r"|reached your specified API usage limits",
}
_REJECTED_REMEDY = "Simplify the schema, raise Retry(attempts=...), or use a stronger model."
# No code tells xAI's and Gemini's 429 for spent credit from a passing limit. Narrow, since those
# also speak of quotas.
_SPENT_WORDING = r"used all available credits|prepayment credits are depleted"


@attrs.define
class _Report:
    """What an error body says, wherever in it the provider put that."""

    messages: list[str] = attrs.Factory(list)
    codes: list[str] = attrs.Factory(list)
    status: int | None = None
    retry_after: float | None = None
    generation: str | None = None

    def read(self, value: object, depth: int = 0) -> None:
        if isinstance(value, str):
            if value.strip() and not any(value in message for message in self.messages):
                self.messages.append(value[:_MAX_BODY])
        elif depth > 4:
            return
        elif isinstance(value, list):
            for item in value[:5]:
                self.read(item, depth + 1)
        elif isinstance(value, dict):
            usual = ("error", "message", "msg", "detail", "details", "metadata", "raw")
            for key in (*usual, "Message", "originalMessage"):  # the last two are AWS's
                self.read(value.get(key), depth + 1)
            for key in ("code", "reason", "type", "status", "status_code"):
                self._read_code(value.get(key))
            if (wrote := value.get("failed_generation")) is not None:
                self.generation = str(wrote)
            if isinstance(delay := value.get("retryDelay"), str):
                self.retry_after = _seconds(delay.removesuffix("s"))

    def _read_code(self, code: object) -> None:
        if isinstance(code, int | str):
            if re.fullmatch(r"[45][0-9][0-9]", str(code)):
                self.status = self.status or int(code)
            elif isinstance(code, str) and code not in ("", "error"):
                self.codes.append(printable(code, limit=100))


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """The error for a response that is not a success. `headers` has lower-case keys."""
    if 300 <= status < 400:
        return ModelError(
            f"The server answered {status}, a redirect, which is not followed.",
            kind="protocol",
            status=status,
            next_action="Set base_url= to the API's final address; check http against https.",
        )
    return _to_error(f"The server answered {status}", parse_body(body), status, headers)


def from_event(error_value: object) -> ModelError:
    """The error for a failure reported inside a successful response, given as decoded JSON."""
    return _to_error("The server reported an error in its reply", error_value, None, {})


def no_reply_in(document: bytes | bytearray) -> ModelError:
    """The error for a successful response whose JSON is neither a reply nor a failure."""
    said = printable(document[:1000].decode("utf-8", "replace"), limit=400)
    return ModelError(f"The server sent JSON with no reply in it: {said}", kind="protocol")


def raise_if_error(event: dict[str, Any]) -> None:
    """Raise if this object, which holds no reply, is an error in a shape that gateways use."""
    if event.get("error") or event.get("detail") or {"code", "message"} <= event.keys():
        raise from_event(event)


def bad_ending(words: str, reason: object, *, is_passing: bool) -> ModelError:
    """The error for a finish reason that leaves no reply. A passing one is worth a retry."""
    message = f"The reply ended {words} {printable(str(reason), limit=100)!r}."
    return ModelError(message, kind="server" if is_passing else "protocol")


def rejected_reply(wrote: str) -> dict[str, str]:
    """The details of an error that the model should hear of, with what it wrote, if known."""
    return {"rejected_reply": printable(wrote)}


def parse_body(body: bytes | bytearray) -> Any:
    """An error body as JSON if it is that, else as the text that a person would want from it."""
    body = body[:_MAX_BODY].strip().removeprefix(b"data:")
    try:
        return json.loads(body)
    except ValueError:
        text = body.decode("utf-8", "replace")
    if text.startswith("<"):
        heading = re.search(r"<(?:title|h1)[^<>]{0,200}>([^<]+)", text, re.IGNORECASE)
        return heading[1] if heading else "a web page"
    return text


def printable(text: str, *, limit: int = _MAX_MESSAGE) -> str:
    """Someone else's text as one bounded line that is safe in a terminal or a log."""
    kept = text[:limit]
    if len(text) > limit:
        # Drop the word that was cut: half of an echoed key could not be recognised and hidden.
        whole = kept.rpartition(" ")[0]
        kept = (whole if len(kept) - len(whole) <= 256 else kept) + " ..."
    if not kept.isprintable():
        kept = "".join(char if char.isprintable() else " " for char in kept)
    return " ".join(kept.split())


def _to_error(
    lead: str, value: object, status: int | None, headers: Mapping[str, str]
) -> ModelError:
    report = _Report()
    report.read({"code": headers.get("x-amzn-errortype", "").partition(":")[0]})
    report.read(value)
    said = printable(" - ".join(report.messages) or ", ".join(report.codes))
    message = f"{lead}: {said}" if said else lead
    details = {"provider_code": report.codes[0]} if report.codes else {}
    if said:
        details["provider_message"] = said
    if request_id := next(filter(None, map(headers.get, _REQUEST_IDS)), None):
        details["request_id"] = printable(request_id, limit=100)
    delays = [delay for delay in (_header_delay(headers), report.retry_after) if delay is not None]
    kind = _classify(status or report.status, report.codes, said)
    # OpenAI and Anthropic say when they know better than the status. Spent credit stays spent.
    advice = {"true": kind != "quota", "false": False}.get(headers.get("x-should-retry", ""))
    is_rejected = report.generation is not None or re.search(
        _REJECTED_WORDING, " ".join([said, *report.codes]), re.IGNORECASE
    )
    if is_rejected and kind in ("bad_request", "server"):
        details |= rejected_reply(report.generation or "")
        advice = True  # the next request differs: it tells the model
    return ModelError(
        message if message.endswith((".", "!", "?")) else f"{message}.",
        kind=kind,
        retryable=advice,
        status=status,
        retry_after=max(delays, default=None),
        details=details,
        next_action=_REJECTED_REMEDY if "rejected_reply" in details else "",
    )


def _classify(status: int | None, codes: list[str], said: str) -> ModelErrorKind:
    plain_codes = {re.sub("[_-]", "", code).lower() for code in codes}
    if kind := _kind_of_codes(plain_codes, _DECISIVE_CODES):
        return kind
    if status is None:
        kind = _kind_of_codes(plain_codes, _GENERAL_CODES) or "server"
    else:
        kind = _STATUSES.get(status, "bad_request" if 400 <= status < 500 else "server")
    if status == 413 and "ratelimitexceeded" in plain_codes:  # Groq's tokens per minute
        return "rate_limit"
    if re.search(_SPENT_WORDING, said):
        return "quota"
    if kind == "bad_request" or (kind == "server" and status in (None, 500)):
        for worded_kind, pattern in _WORDING.items():
            if re.search(pattern, said, re.IGNORECASE):
                return worded_kind
    return kind


def _kind_of_codes(codes: set[str], table: Mapping[ModelErrorKind, str]) -> ModelErrorKind | None:
    return next((kind for kind, known in table.items() if codes & set(known.split())), None)


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) and seconds >= 0 else None


def _timestamp(text: str) -> float | None:
    from email.utils import parsedate_to_datetime  # slow to import

    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _header_delay(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := _seconds(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    if (seconds := _seconds(value)) is not None:
        return seconds
    if (moment := _timestamp(value)) is None:
        return None
    # By the server's own clock where it gives one, since ours may differ.
    return max(0.0, moment - (_timestamp(headers.get("date", "")) or time.time()))
