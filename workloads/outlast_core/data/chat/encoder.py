"""From conversations to tokens and targets."""

import secrets
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from outlast_api.errors import InputError
from outlast_api.model_spec import ModelSpec
from outlast_core.data.chat.cutting import fitted
from outlast_core.data.chat.examples import Entry, serialised
from outlast_core.data.chat.formatter import Pieces, Setup
from outlast_core.data.chat.layouts import Example
from outlast_core.data.chat.messages import Message, Tool, linked, messages_of, tools_of
from outlast_core.data.chat.outcomes import CUT_BY_TEMPLATE, DroppedError
from outlast_core.data.chat.renderer import Renderer
from outlast_core.data.chat.settings import DEEPSEEK_TEMPLATE, ChatSettings, read_settings
from outlast_core.data.samples import Conversation, Sample
from outlast_core.data.tokenizer import JobTokenizer, encoded, load_tokenizer, tokenizer_folder

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer


class Result(NamedTuple):
    """What becomes of a record."""

    sample: Sample
    """Empty if it is dropped."""
    outcome: str | None
    """Why it is dropped or cut."""
    detail: str = ""


class ChatEncoder:
    """For any number of threads. Close it, since templates are rendered in other processes."""

    def __init__(
        self, tokenizer: JobTokenizer, settings: ChatSettings, stop_ids: Sequence[int], origin: str
    ) -> None:
        """`stop_ids` are those that the model declares. `origin` names the template in errors."""
        self.tokenizer = tokenizer
        template = settings.template or DEEPSEEK_TEMPLATE
        self.settings = replace(settings, template=template)
        backend = tokenizer.backend
        declared = [i for i in (*stop_ids, tokenizer.info.end_id) if tokenizer.spelling(i)]
        added = backend.get_added_tokens_decoder().values()
        begin = filter(None, [settings.tokens.get("bos_token")])
        setup = Setup(
            template=template,
            variables=settings.tokens,
            added_tokens=[token.content for token in added],
            special_tokens=[*(token.content for token in added if token.special), *begin],
            declared_stops=[tokenizer.spelling(i) for i in declared],
            # Random, so that no record spells it. It changes no token.
            alias=f"\x1f{secrets.token_hex(6)}{{}}\x1f",
        )
        self._renderer = Renderer(setup, origin)
        stops = [_id(backend, token) for token in self._renderer.stop_tokens]
        self.stop_ids: list[int] = list(dict.fromkeys([*stops, *declared]))
        self._add_aliases(setup.alias)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._renderer.close()

    def prompt_tokens(self, messages: list[Message], tools: list[Tool] | None = None) -> list[int]:
        """The conversation as training would see it, and the template's call for a reply."""
        example = Example([linked(messages_of(messages, "messages"))], tools_of(tools, "tools"))
        if not example.conversations[0]:
            raise InputError("the prompt has no messages")
        (answer,) = self._renderer.render([Entry("the prompt", serialised(example))], True)
        (encoding,) = encoded(self._encoder.encode_batch_fast, answer["texts"][0])
        return list(self._real_ids[encoding.ids].tolist())

    def encode(self, entries: list[Entry], length: int) -> list[Result]:
        answers = self._renderer.render(entries)
        texts = ["".join(pieces) for answer in answers for pieces in answer.get("texts", ())]
        encodings = iter(encoded(self._encoder.encode_batch, texts))

        def result(answer: dict[str, Any]) -> Result:
            if "dropped" in answer:
                return Result((), answer["dropped"], answer["detail"])
            sample = tuple([self._marked(next(encodings), pieces) for pieces in answer["texts"]])
            try:
                sample, cut = fitted(sample, length)
            except DroppedError as error:
                return Result((), error.reason)
            return Result(sample, cut or (None if answer["whole"] else CUT_BY_TEMPLATE))

        return list(map(result, answers))

    def _add_aliases(self, alias: str) -> None:
        """An encoder that takes each control token for text, and its alias for the token."""
        from tokenizers import AddedToken

        backend, controls = self.tokenizer.backend, self._renderer.control_tokens
        self._encoder = encoder = type(backend).from_str(self.tokenizer.text_encoder.to_str())
        # It would trim the offsets of tokens.
        encoder.post_processor = None
        encoder.encode_special_tokens = True
        originals = {t.content: t for t in backend.get_added_tokens_decoder().values()}
        encoder.add_special_tokens(
            [token for token in controls if token in originals and not originals[token].special]
        )
        names = {alias.format(number): token for number, token in enumerate(controls)}
        likes = {name: originals.get(token, AddedToken(token)) for name, token in names.items()}
        encoder.add_tokens(
            [
                AddedToken(name, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)
                for name, like in likes.items()
            ]
        )
        real = {_id(encoder, name): _id(backend, token) for name, token in names.items()}
        self._alias_ids = frozenset(real)
        self._real_ids = np.arange(max(self.tokenizer.info.size, max(real) + 1), dtype=np.int64)
        self._real_ids[list(real)] = list(real.values())

    def _marked(self, encoding: Encoding, pieces: Pieces) -> Conversation:
        """A token that holds any of a reply's characters is a target."""
        ids = encoding.ids

        def span(token: int) -> tuple[int, int]:
            return encoding.token_to_chars(token) or (0, 0)

        def token_at(character: int) -> int:
            return bisect_right(range(len(ids)), character, key=lambda token: span(token)[1])

        is_target = np.zeros(len(ids), np.bool_)
        bounds = list(accumulate(map(len, pieces)))
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            first, last = token_at(start), token_at(end - 1)
            # A header's token may swallow the white space that a reply begins with.
            if first < last and ids[first] in self._alias_ids:
                first += span(first)[0] < start
            is_target[max(first, 1) : last + 1] = True
        return Conversation(self._real_ids[ids], is_target)


def _id(tokenizer: Tokenizer, token: str) -> int:
    found = tokenizer.token_to_id(token)
    assert found is not None
    return found


def open_chat(folder: str, stop_ids: Sequence[int] = ()) -> ChatEncoder:
    """With the tokenizer and chat template of a model's folder, or else DeepSeek's template."""
    model = ModelSpec.model_construct(tokenizer=folder)
    tokenizer = load_tokenizer(model)
    return ChatEncoder(
        tokenizer, read_settings(tokenizer, tokenizer_folder(model)), stop_ids, folder
    )
