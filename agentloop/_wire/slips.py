"""Replies that the model got wrong and may get right if asked again: a bad call, or no answer.

Servers' rejections: console.groq.com/docs/tool-use, ai.google.dev/api/generate-content.
"""

from .._values.errors import ModelError
from .._values.messages import ToolResultMessage, UserMessage
from .reply import ReplyBuffer
from .request import Request

# What decoders keep to send back, as against a provider's own content, such as an image.
_BOOKKEEPING = frozenset(("reasoning_details", "extra_content", "container", "searchEntryPoint"))


def with_correction(request: Request, error: ModelError) -> Request | None:
    """The request, telling the model why the server threw its reply away, if that is the error."""
    if (rejected := error.details.get("rejected_reply")) is None:
        return None
    wrote = f"\nYou wrote: {rejected}" if rejected else ""
    text = f"Your last reply was rejected, and no tool ran. {error.message}{wrote}\nTry again."
    return request.replace(messages=(*request.messages, UserMessage(text, source="correction")))


def require_answer(request: Request, reply: ReplyBuffer) -> None:
    """Raise a retryable error if the model was asked something, and ended without a word."""
    if reply.finish_reason != "stop" or not _awaits_answer(request):
        return
    if not reply.has_content(besides=_BOOKKEEPING):
        raise ModelError(
            "The model's reply has no text and no tool call.",
            kind="server",
            details={"empty_reply": True},
            next_action="Try again, reword the prompt, or use another model. If saying nothing is "
            "a valid answer, have the model say so in a word.",
        )


def _awaits_answer(request: Request) -> bool:
    if request.output_schema is not None:  # the loop tells the model that its answer is invalid
        return False
    match request.messages[-2:]:
        case [ToolResultMessage(), UserMessage(source="prompt")]:
            return request.step == 1  # later, it is a hook's note after the model's own tools
        case [*_, UserMessage()]:
            return True
    return False
