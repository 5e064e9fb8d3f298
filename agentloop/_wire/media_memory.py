"""Finding a history's images and files. What judges them is imported only if there are any."""

from typing import TYPE_CHECKING

from .._values.messages import AssistantMessage, Message, TextPart, UserMessage
from .media import is_text_file

if TYPE_CHECKING:
    from .media_filter import Attachments, Place, Sniffed
    from .media_rules import MediaRules


class MediaMemory:
    """What one turn knows of its images and files. Each message is looked at once.

    Attributes:
        learned: The rules that got a request through after a refusal, by model.
        reported: What the caller has been told of.
    """

    def __init__(self) -> None:
        self.learned: dict[object, MediaRules] = {}
        self.reported: dict[object, None] = {}  # smaller than a set when empty
        self._seen: tuple[Message, ...] = ()
        self._found: dict[Place, Sniffed] = {}

    def attachments(self, messages: tuple[Message, ...]) -> "Attachments | None":
        if messages[: len(self._seen)] != self._seen:  # a hook has edited the history
            self._seen, self._found = (), {}
        for index in range(len(self._seen), len(messages)):
            if not isinstance(message := messages[index], AssistantMessage):
                for position, part in enumerate(message.content):
                    if not (isinstance(part, TextPart) or is_text_file(part)):
                        from .media_filter import sniff

                        self._found[index, position] = sniff(part)
        self._seen = messages
        if not self._found:
            return None
        from .media_filter import Attachments

        return Attachments(messages, dict(reversed(self._found.items())), _open_prompt(messages))


def _open_prompt(messages: tuple[Message, ...]) -> int | None:
    for index in reversed(range(len(messages))):
        if not isinstance(message := messages[index], UserMessage):
            break
        if message.source == "prompt":
            return index if message.client_id is None else None
    return None
