"""From an example to the text that is tokenised, with its replies set apart."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat import outcomes, spelling
from outlast_core.data.chat.dialect import any_of, learn_dialect
from outlast_core.data.chat.layouts import Example
from outlast_core.data.chat.messages import Message, Tool
from outlast_core.data.chat.outcomes import DroppedError
from outlast_core.data.chat.replies import Rendering, is_whole
from outlast_core.data.chat.template import RefusalError, Template
from outlast_core.data.chat.templated import templated_part

# Breaks up a special token that a message spells. No record holds a lone surrogate.
_BREAK = "\ud800"

Pieces = list[str]
"""Context and reply by turns, ending with a reply."""


@dataclass(frozen=True)
class Setup:
    template: str
    variables: dict[str, str]
    """Such as `bos_token`. There is always an `eos_token`."""
    added_tokens: list[str]
    special_tokens: list[str]
    declared_stops: list[str]
    alias: str
    """In the text, `alias.format(n)` stands for `Formatter.control_tokens[n]`."""


class Formatter:
    """Only the template's own special tokens become aliases, so all else is tokenised as text."""

    def __init__(self, setup: Setup) -> None:
        self._template = Template(setup.template, setup.variables)
        self._dialect = dialect = learn_dialect(
            self._template, setup.added_tokens, setup.declared_stops
        )
        self._eos = setup.variables["eos_token"]
        last = [dialect.last_stop or self._eos, *filter(None, [dialect.call_stop])]
        self.stop_tokens = list(dict.fromkeys([*last, dialect.earlier_stop or self._eos]))
        if short := [token for token in self.stop_tokens if len(token) < 2]:
            raise InputError(f"{short[0]!r} is too like text to end a reply; set another endToken")
        special = [token for token in (*setup.special_tokens, *self.stop_tokens) if len(token) > 1]
        self.control_tokens = list(dict.fromkeys([*special, *dialect.turn_tokens]))
        self._aliases = {t: setup.alias.format(n) for n, t in enumerate(self.control_tokens)}
        self._special, self._control = any_of(special), any_of(self.control_tokens)
        self._last_stops, self._stops = any_of(last), any_of(self.stop_tokens)

    def sample(self, example: Example) -> tuple[list[Pieces], bool]:
        """With whether the template wrote all of every reply. Raises DroppedError."""
        sides = example.conversations
        for side in sides:
            if part := templated_part(side, self._dialect, self.stop_tokens):
                raise DroppedError(outcomes.ALREADY_TEMPLATED, part)
        if len(sides) == 2:
            _check_pair(example)
        weighed = [_weighed(side, example.prompt_length) for side in sides]
        try:
            written = [self._pieces(messages, example.tools) for messages in weighed]
        except RefusalError as error:
            raise DroppedError(outcomes.REFUSED_BY_TEMPLATE, str(error)) from None
        return [pieces for pieces, _ in written], all(whole for _, whole in written)

    def prompt(self, messages: list[Message], tools: list[Tool]) -> str:
        if part := templated_part(messages, self._dialect, []):
            raise InputError(f"{outcomes.MEANINGS[outcomes.ALREADY_TEMPLATED]} ({part})")
        messages, tools = self._adapted(messages, tools)
        return self._aliased(self._template.render(messages, tools, ask=True))

    def _pieces(self, messages: list[Message], tools: list[Tool]) -> tuple[Pieces, bool]:
        messages, tools = self._adapted(messages, tools)
        replies = [index for index, entry in enumerate(messages) if entry.pop("weight", 0)]
        rendering = Rendering(self._template, self._dialect, messages, tools)
        bounds = [0]
        for index in replies:
            stops = self._last_stops if index == replies[-1] else self._stops
            bounds += rendering.reply(index, stops)
        if bounds != sorted(bounds):
            raise DroppedError(outcomes.REPLY_NOT_FOUND)
        pieces = [rendering.text[start:end] for start, end in pairwise(bounds)]
        whole = all(map(is_whole, pieces[1::2], (messages[i] for i in replies), strict=True))
        return list(map(self._aliased, pieces)), whole

    def _adapted(
        self, messages: list[Message], tools: list[Tool]
    ) -> tuple[list[Message], list[Tool]]:
        """Copies, in which the template loses nothing and every reply has a stop token."""
        dialect = self._dialect
        messages, tools = spelling.with_bare_results(messages), spelling.unlisted(tools, messages)
        if tools and not dialect.writes_tools:
            messages, tools = spelling.with_tools_as_text(messages, tools), []
        if not dialect.call_stop:
            messages = spelling.with_calls_as_text(messages)
        elif dialect.wants_json_arguments:
            messages = spelling.with_arguments_as_json(messages)
        if not dialect.writes_system:
            messages = spelling.with_system_as_user(messages)
        adapted = []
        for index, entry in enumerate(messages, 1):
            is_reply = entry["role"] == "assistant"
            # A reply may need a token that also frames turns, such as </think>.
            copy = _broken_up(entry, self._special if is_reply else self._control)
            stop = dialect.last_stop if index == len(messages) else dialect.earlier_stop
            if is_reply and not stop and "tool_calls" not in copy:
                copy["content"] += self._eos
            adapted.append(copy)
        return adapted, _broken_up(tools, self._control)

    def _aliased(self, text: str) -> str:
        return self._control.sub(lambda token: self._aliases[token[0]], text).replace(_BREAK, "")


def _broken_up(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        # Again, for a token that lay inside another.
        while tokens.search(value):
            value = tokens.sub(lambda token: token[0][0] + _BREAK + token[0][1:], value)
        return value
    if isinstance(value, dict):
        return {_broken_up(key, tokens): _broken_up(item, tokens) for key, item in value.items()}
    return [_broken_up(item, tokens) for item in value] if isinstance(value, list) else value


def _check_pair(example: Example) -> None:
    chosen, rejected = (side[example.prompt_length :] for side in example.conversations)
    if chosen == rejected:
        raise DroppedError(outcomes.SAME_REPLIES)
    if any(ending and ending[0]["role"] != "assistant" for ending in (chosen, rejected)):
        raise DroppedError(outcomes.DIFFERENT_PROMPTS)


def _weighed(messages: list[Message], prompt_length: int) -> list[Message]:
    """Up to the last reply to train on. Those have a weight of 1. An empty one would teach a
    false stop."""
    weighed, end, is_prompted, reason = [], 0, False, outcomes.NO_REPLY
    for index, entry in enumerate(messages):
        has_text = bool(entry["content"].strip() or entry.get("tool_calls"))
        if entry["role"] != "assistant":
            is_prompted = is_prompted or has_text
        elif index >= prompt_length and entry.get("weight", 1):
            if is_prompted and has_text:
                entry, end = {**entry, "weight": 1}, index + 1
            else:
                reason = outcomes.EMPTY_REPLY if is_prompted else outcomes.NO_PROMPT
        weighed.append(entry)
    if not end:
        raise DroppedError(reason)
    return weighed[:end]
