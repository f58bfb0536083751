"""Replies to conversations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from outlast_api.errors import InputError
from outlast_train.inference.generation import Generator, Reply

if TYPE_CHECKING:
    from outlast_core.data.chat.encoder import ChatEncoder
    from outlast_core.data.chat.examples import Prompt


@dataclass(frozen=True)
class Chat:
    encoder: ChatEncoder
    generator: Generator

    def replies(self, prompts: Sequence[Prompt], count: int) -> Iterator[list[dict[str, Any]]]:
        """Messages, each with `stopped`. Every prompt is checked before any is answered."""
        encoded = []
        for number, prompt in enumerate(prompts, 1):
            try:
                encoded.append(self._tokens(prompt))
            except InputError as error:
                raise InputError(f"prompt {number}: {error}") from None
        for tokens, replies in zip(encoded, self.generator.replies(encoded, count), strict=True):
            yield [
                {"role": "assistant", "content": self._text(tokens, r), "stopped": r.stopped}
                for r in replies
            ]

    def _tokens(self, prompt: Prompt) -> list[int]:
        tokens = self.encoder.prompt_tokens(prompt.messages, prompt.tools)
        if not tokens:
            raise InputError("the chat template makes no tokens of it")
        return tokens

    def _text(self, prompt: list[int], reply: Reply) -> str:
        decode = partial(self.encoder.tokenizer.backend.decode, skip_special_tokens=False)
        text: str = decode(reply.tokens)
        # The space after "Assistant:" is the template's.
        return text if decode(prompt[-1:])[-1:].isspace() else text.removeprefix(" ")
