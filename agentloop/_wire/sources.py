"""The pages that a reply cites, put on the parts whose words they support."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from .reply import ReplyBuffer


class Source(NamedTuple):
    url: object
    title: object
    start: int = 0
    end: int = 0


def objects_in(value: Any) -> list[dict[str, Any]]:
    """The objects of a list: an odd source is not worth losing the reply for."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def span_of(start: object, end: object) -> tuple[int, int]:
    start = start or 0  # Google leaves out a zero
    return (start, end) if type(start) is int and type(end) is int and 0 <= start < end else (0, 0)


def sources_in(value: Any) -> Iterator[Source]:
    """From OpenAI's annotations, or a list of URLs or of search results.

    docs.x.ai/developers/tools/citations, and the `groq` SDK's types. Perplexity's, Mistral's
    and Z.ai's shapes follow others' clients.
    """
    for item in value if isinstance(value, list) else ():
        if isinstance(item, str):
            yield Source(item, "")
        elif isinstance(item, dict):
            page = item["url_citation"] if isinstance(item.get("url_citation"), dict) else item
            span = span_of(page.get("start_index"), page.get("end_index"))
            yield Source(page.get("url") or page.get("link"), page.get("title"), *span)


def cite_all(reply: ReplyBuffer, sources: Iterable[Source]) -> None:
    """Offsets are in all the reply's text. A page cited already is not also listed bare."""
    if not (sources := [source for source in sources if isinstance(source.url, str)]):
        return
    drafts = reply.text_drafts or [reply.start("text")]
    starts = [0, *accumulate(len(draft.text) for draft in drafts)]
    known = {source.url for source in sources if source.end}
    titles = {source.url: source.title for source in sources if source.title}
    for url, title, start, end in sources:
        if not end and url not in known:
            drafts[-1].cite(url, titles.get(url))
        at = min(bisect_right(starts, start), len(drafts)) - 1
        while at < len(drafts) and starts[at] < end:
            drafts[at].cite(url, title or titles.get(url), start - starts[at], end - starts[at])
            at += 1
