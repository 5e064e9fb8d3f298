"""What Gemini's own tools did, and which sources support which words."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from ..blocks import Holder
from ..reply import ReplyBuffer
from ..sources import Source, cite_all, objects_in, span_of

_Json = dict[str, Any]
_LATER_BYTES = bytes(range(0x80, 0xC0))  # of a character in UTF-8
_MAX_SEARCHES = 256  # for a segment that is not where it is said to be; each reads all the text


class Grounding(Holder):
    """Gathers metadata from any chunk. Spans are placed at the end, when all the text is known."""

    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._told: set[tuple[str, str]] = set()
        self._chunks: list[_Json] = []
        self._supports: list[_Json] = []
        self._recited: list[_Json] = []
        self._entry_point: _Json = {}  # search suggestions, which Google's terms ask apps to show

    def read_part(self, part: _Json) -> None:
        if isinstance(code := part.get("executableCode"), dict):
            self.reply.add_hosted_call("code_execution", code)
        elif isinstance(call := part.get("toolCall"), dict):
            name = str(call.get("toolName") or call.get("toolType") or "tool").lower()
            name = "web_search" if name.startswith("google_search") else name
            arguments = call["args"] if isinstance(call.get("args"), dict) else {}
            self.reply.add_hosted_call(name, arguments)
            values = _strings(arguments.get("queries")) + _strings(arguments.get("urls"))
            self._told.update((name, value) for value in values or [""])

    def read_pages(self, pages: Any) -> None:
        if isinstance(pages, dict):
            urls = [page.get("retrievedUrl") for page in objects_in(pages.get("urlMetadata"))]
            self._tell("url_context", "urls", _strings(urls))

    def read_recited(self, citations: Any) -> None:
        if isinstance(citations, dict):  # Vertex's name, and the Gemini API's
            self.charge_json(citations)
            self._recited += objects_in(
                citations.get("citations") or citations.get("citationSources")
            )

    def read(self, grounding: Any) -> None:
        if not isinstance(grounding, dict):
            return
        if isinstance(entry_point := grounding.get("searchEntryPoint"), dict) and entry_point:
            self._entry_point = entry_point
        queries = [_strings(grounding.get(f"{kind}SearchQueries")) for kind in ("web", "image")]
        self._tell("web_search", "queries", queries[0] + queries[1])
        self._tell("retrieval", "queries", _strings(grounding.get("retrievalQueries")))
        chunks = [_page_in(chunk) for chunk in objects_in(grounding.get("groundingChunks"))]
        supports = objects_in(grounding.get("groundingSupports"))
        self.charge_json({"chunks": chunks, "supports": supports})
        # Indices run over the whole stream, whose chunks come once each, or all over again.
        is_repeat = chunks[: len(self._chunks)] == self._chunks
        self._chunks += chunks[len(self._chunks) :] if is_repeat else chunks
        self._supports += supports

    def _tell(self, name: str, field: str, values: list[str]) -> None:
        """Gemini 3 tells of a call in a part, and again in the metadata."""
        new = [value for value in dict.fromkeys(values) if (name, value) not in self._told]
        if new and (name, "") not in self._told:
            self._told.update((name, value) for value in new)
            self.reply.add_hosted_call(name, {field: new})

    def close(self) -> None:
        if entry_point := self._entry_point:
            self._entry_point = {}
            keep_remark(self.reply, {"searchEntryPoint": entry_point})
        if not (self._chunks or self._recited):
            return
        self.uncharge()
        utf8 = "".join([draft.text for draft in self.reply.text_drafts]).encode()
        sources = list(self._sources(utf8))
        offsets = sorted({0, *[at for source in sources for at in (source.start, source.end)]})
        characters = {0: 0}
        for last, at in pairwise(offsets):  # counts first bytes, as an offset may cut a character
            characters[at] = characters[last] + len(utf8[last:at].translate(None, _LATER_BYTES))
        placed = [Source(url, title, characters[a], characters[b]) for url, title, a, b in sources]
        cite_all(self.reply, placed)

    def _sources(self, utf8: bytes) -> Iterator[Source]:
        """With offsets in bytes of all the text."""
        searches = 0
        for support in self._supports:
            segment = support["segment"] if isinstance(support.get("segment"), dict) else {}
            start, end = span_of(segment.get("startIndex"), segment.get("endIndex"))
            words = str(segment.get("text") or "").encode("utf-8", "replace")
            if words and not utf8.startswith(words, start):  # it counts from a later part
                searches += 1
                start = utf8.find(words, start) if searches <= _MAX_SEARCHES else -1
            if words:
                start, end = span_of(start, start + len(words))
            indices = support.get("groundingChunkIndices")
            for index in indices if isinstance(indices, list) else ():
                if type(index) is int and 0 <= index < len(self._chunks):
                    yield Source(**self._chunks[index], start=start, end=end)
        for each in self._recited:
            span = span_of(each.get("startIndex"), each.get("endIndex"))
            yield Source(each.get("uri"), each.get("title"), *span)
        if not self._supports:  # as with a typed answer
            yield from (Source(**chunk) for chunk in self._chunks)


def keep_remark(reply: ReplyBuffer, data: _Json, text: str = "") -> None:
    """Keep what the server says about a reply. No model wrote it, so it is not billed as output."""
    before = reply.progress
    reply.add_text(text)
    reply.start("provider").keep(data)
    reply.add_progress(before - reply.progress)


def _page_in(chunk: _Json) -> _Json:
    """A chunk has one field: `web`, `maps`, `image` or `retrievedContext`."""
    page = next(iter(objects_in(list(chunk.values()))), {})
    return {"url": page.get("uri") or page.get("sourceUri"), "title": page.get("title")}


def _strings(value: Any) -> list[str]:
    items = value if isinstance(value, list) else ()
    return [item for item in items if item and isinstance(item, str)]
