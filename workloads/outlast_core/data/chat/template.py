"""A Jinja chat template, with the functions and settings that `transformers` gives it."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from outlast_api.errors import InputError
from outlast_core.data.chat.messages import Message, Tool

# A job's tokens may not depend on when it starts. Llama 3's templates fall back on this day.
TODAY = datetime(2024, 7, 26)


class RefusalError(InputError):
    """The template called `raise_exception`."""


class Template:
    def __init__(self, source: str, variables: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        del environment.filters["random"], environment.globals["lipsum"]
        environment.globals.update(variables, raise_exception=_refuse, strftime_now=TODAY.strftime)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template: {error.message}") from None
        except (RecursionError, MemoryError, SyntaxError, ValueError) as error:
            raise InputError(f"the chat template cannot be compiled: {error!r:.200}") from None
        # Jinja merges a chain of globals at every render, which takes longer than a short chat.
        self._template.globals = dict(self._template.globals)

    def render(self, messages: list[Message], tools: list[Tool], ask: bool = False) -> str:
        """With `ask`, it ends with the generation prompt."""
        try:
            return self._template.render(
                messages=messages, tools=tools or None, documents=None, add_generation_prompt=ask
            )
        except RefusalError:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            raise InputError(f"the chat template failed with {cause:.300}") from None


class _Generation(Extension):
    """Accepts `{% generation %}`. Replies are found in the same way with it and without."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> jinja2.nodes.Scope:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise RefusalError(f"the chat template says: {message!s:.300}")
