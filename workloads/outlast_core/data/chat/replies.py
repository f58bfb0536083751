"""Where the replies lie in a rendered conversation.

A reply starts where the prompt that would ask for it ends, and ends with its stop token.
"""

import re
from functools import cached_property

from outlast_core.data.chat.dialect import Dialect
from outlast_core.data.chat.messages import Message, Tool, common_start
from outlast_core.data.chat.outcomes import REPLY_NOT_FOUND, DroppedError
from outlast_core.data.chat.template import Template

# No record holds a lone surrogate.
_MARK = "\ud801"
_ANCHOR = re.compile(f"{_MARK}(\\d+){_MARK}")
_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_TAG = re.compile(r"</?\w+>")
_WORD = re.compile(r"\w+")


class Rendering:
    def __init__(
        self, template: Template, dialect: Dialect, messages: list[Message], tools: list[Tool]
    ) -> None:
        self._template = template
        self._dialect = dialect
        self._messages = messages
        self._tools = tools
        self.text = template.render(messages, tools)

    def reply(self, index: int, stops: re.Pattern[str]) -> tuple[int, int]:
        """The start and end of message `index`. No message's text may spell one of `stops`."""
        prompt = self._template.render(self._messages[:index], self._tools, ask=True)
        start = len(prompt) if self.text.startswith(prompt) else self._aligned_start(index)
        stop = stops.search(self.text, start)
        if not stop or not _holds(self.text[start : stop.end()], self._messages[index]):
            raise DroppedError(REPLY_NOT_FOUND)
        return start, stop.end()

    def _aligned_start(self, index: int) -> int:
        """For a template that rewrites earlier turns. An anchor in the message before the reply
        shows where to lay the end of the prompt on the whole text."""
        prompt = self._template.render(self._anchored[:index], self._tools, ask=True)
        prompt, anchors = _without_anchors(prompt)
        shared = [number for number in anchors if number in self._anchors]
        here, there = (anchors[max(shared)], self._anchors[max(shared)]) if shared else (0, 0)
        tail = prompt[here:]
        alike = len(common_start(tail, self.text[there : there + len(tail)]))
        header = max(len(tail) - self._dialect.header_length, 0)
        if alike < header:
            raise DroppedError(REPLY_NOT_FOUND)
        # A generation prompt may end in <think> where the reply happens to begin with <b>.
        ends = (unit.end() for unit in _UNIT.finditer(tail, header))
        return there + max((end for end in ends if end <= alike), default=header)

    @cached_property
    def _anchored(self) -> list[Message]:
        return [_with_anchor(entry, number) for number, entry in enumerate(self._messages)]

    @cached_property
    def _anchors(self) -> dict[int, int]:
        text, anchors = _without_anchors(self._template.render(self._anchored, self._tools))
        if text != self.text:
            raise DroppedError(REPLY_NOT_FOUND)
        return anchors


def _with_anchor(entry: Message, number: int) -> Message:
    """Templates trim a text and look for tags in it, so the anchor goes inside, clear of those."""
    content = entry["content"]
    if entry["role"] == "system" or not content.strip():
        return entry
    start, end = len(content) - len(content.lstrip()), len(content.rstrip())
    tag = content.rfind("<", start, end) if content[end - 1] == ">" else -1
    at = tag if tag > start else end
    return {**entry, "content": f"{content[:at]}{_MARK}{number}{_MARK}{content[at:]}"}


def _without_anchors(text: str) -> tuple[str, dict[int, int]]:
    """With the place that each had."""
    parts = _ANCHOR.split(text)
    places, place = {}, 0
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        place += len(before)
        places[int(number)] = place
    return "".join(parts[::2]), places


def is_whole(text: str, reply: Message) -> bool:
    """Whether `text` has every word of the reply. Templates rewrite tags and white space."""
    names = " ".join(call["function"]["name"] for call in reply.get("tool_calls", ()))
    parts = reply["content"], reply.get("reasoning_content", ""), names
    return all(part.strip() in text or _has_words(text, _TAG.sub(" ", part)) for part in parts)


def _has_words(text: str, part: str) -> bool:
    at = 0
    for word in _WORD.findall(part):
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True


def _holds(text: str, reply: Message) -> bool:
    """Whether the template wrote the reply there, as far as its last word shows."""
    calls = reply.get("tool_calls")
    ending = calls[-1]["function"]["name"] if calls else reply["content"].rstrip()[-32:]
    return all(word in text for word in _WORD.findall(ending)[-1:])
