"""A job's tokenizer: the user's tokenizer.json, or one token for each byte."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from outlast_api.errors import InputError
from outlast_api.model_spec import BYTE_TOKENIZER, ModelSpec
from outlast_core import storage
from outlast_core.data.files import current_version, first_reading
from outlast_core.data.prepared import TokenizerInfo

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

MAX_TOKENIZER_BYTES = 512 * 2**20

_FIX = "name a tokenizer.json, a folder that holds one, or `bytes`"
_BYTE_END_TOKEN = "<|endoftext|>"
_KNOWN_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "<eos>",
    "[EOS]",
)


@dataclass(frozen=True)
class JobTokenizer:
    backend: Tokenizer
    text_encoder: Tokenizer
    """The same, except that a special token spelt out in a text stays text."""
    is_bytes: bool
    begin_ids: list[int]
    """What the tokenizer puts before a text."""
    info: TokenizerInfo

    def spelling(self, token_id: int) -> str:
        """Empty if there is no such token."""
        return (self.backend.id_to_token(token_id) or "") if 0 <= token_id < self.info.size else ""

    def files(self, chat_config: dict[str, str] | None = None) -> dict[str, bytes]:
        """The folder that `AutoTokenizer` loads."""
        begin_id = self.info.begin_id
        config = {
            # A model's own class, such as LlamaTokenizer, may replace the rules in tokenizer.json.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": None if begin_id is None else self.backend.id_to_token(begin_id),
            "eos_token": self.backend.id_to_token(self.info.end_id),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **(chat_config or {}),
        }
        return {
            "tokenizer.json": self.backend.to_str().encode(),
            "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        }


def tokenizer_size(model: ModelSpec) -> int:
    uri = _file_uri(model)
    return size_of(read_tokenizer(uri)) if uri else 256 + 1


def tokenizer_folder(model: ModelSpec) -> list[str]:
    """The one that holds its tokenizer.json; none for `bytes`."""
    uri = _file_uri(model)
    return [uri.rpartition("/")[0] or "."] if uri else []


def encoded(encode_batch: Callable[..., list[Encoding]], texts: list[str]) -> list[Encoding]:
    """With no token added. `encode_batch` is a tokenizer's method."""
    try:
        return encode_batch(texts, add_special_tokens=False)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise InputError(f"spec.model.tokenizer: it cannot encode the text: {error}") from None


def load_tokenizer(model: ModelSpec) -> JobTokenizer:
    uri = _file_uri(model)
    backend = read_tokenizer(uri) if uri else _byte_tokenizer()
    end_token = model.end_token or (uri and _configured_end_token(uri)) or _known_end_token(backend)
    end_id = backend.token_to_id(end_token)
    if end_id is None:
        raise InputError(
            f"spec.model.endToken: the tokenizer has no token {end_token!r}; name one that it has"
        )
    probe = backend.encode("a 1", add_special_tokens=True)
    begin_ids = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
    # `transformers` makes these special in any case, and tokenizer.json has to agree with it.
    special = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
    plain = [i for i in (*begin_ids[:1], end_id) if i not in special]
    backend.add_special_tokens([backend.id_to_token(i) for i in plain])
    info = TokenizerInfo(size=size_of(backend), begin_id=next(iter(begin_ids), None), end_id=end_id)
    return JobTokenizer(backend, _text_encoder(backend, special), uri is None, begin_ids, info)


def stored_tokenizer(output: str) -> JobTokenizer:
    """The copy in a job's output, which lasts whatever becomes of the original."""
    found = load_tokenizer(ModelSpec.model_construct(tokenizer=storage.join(output, "tokenizer")))
    return replace(found, is_bytes=found.backend.to_str() == _byte_tokenizer().to_str())


def _text_encoder(backend: Tokenizer, special: set[int]) -> Tokenizer:
    rules = json.loads(backend.to_str())
    if rules["model"]["type"] == "Unigram":
        # This model also finds special tokens among its own pieces, so give them other spellings.
        pieces = rules["model"]["vocab"]
        for token in rules["added_tokens"]:
            if token["id"] in special and token["id"] < len(pieces):
                token["content"] = pieces[token["id"]][0] = f"\uffff{token['content']}\uffff"
    encoder = type(backend).from_str(json.dumps(rules))
    encoder.encode_special_tokens = True
    return encoder


def size_of(backend: Tokenizer) -> int:
    """The highest id plus one."""
    return int(max(backend.get_vocab(with_added_tokens=True).values(), default=-1)) + 1


def _file_uri(model: ModelSpec) -> str | None:
    uri = model.tokenizer
    if uri is None or uri == BYTE_TOKENIZER:
        return None
    with first_reading("spec.model.tokenizer"), storage.reaching(uri):
        fs, path = storage.locate(uri)
        is_file = uri.endswith(".json") or fs.isfile(path)
    return uri if is_file else storage.join(uri, "tokenizer.json")


def read_tokenizer(uri: str, field: str = "spec.model.tokenizer", fix: str = _FIX) -> Tokenizer:
    """Without padding, truncation and dropout."""
    from tokenizers import Tokenizer

    with first_reading(field):
        try:
            if current_version(uri).size > MAX_TOKENIZER_BYTES:
                raise InputError(f"{uri} is larger than {MAX_TOKENIZER_BYTES >> 20} MiB; {fix}")
            content = storage.read(uri)
        except FileNotFoundError:
            raise InputError(f"{uri} does not exist; {fix}") from None
        try:
            backend = Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise InputError(f"{uri} is not a tokenizer ({error}); {fix}") from None
    backend.no_padding()
    backend.no_truncation()
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None
    return backend


def _configured_end_token(tokenizer_uri: str) -> str | None:
    uri = storage.join(tokenizer_uri.rpartition("/")[0], "tokenizer_config.json")
    with first_reading("spec.model.tokenizer"):
        try:
            token = json.loads(storage.read(uri)).get("eos_token")
        except FileNotFoundError:
            return None
        except (ValueError, AttributeError) as error:
            raise InputError(
                f"{uri} is not a JSON object ({error}); repair it, or set spec.model.endToken"
            ) from None
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _known_end_token(backend: Tokenizer) -> str:
    present = [name for name in _KNOWN_END_TOKENS if backend.token_to_id(name) is not None]
    if len(present) != 1:
        found = f"it has {' and '.join(present)}" if present else "it has none of the usual names"
        raise InputError(
            f"spec.model.endToken: the tokenizer does not say which token ends a document, and "
            f"{found}; set endToken"
        )
    return present[0]


def _byte_tokenizer() -> Tokenizer:
    """Each byte's id is its value."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # ByteLevel spells a printable byte as itself, and the others in order from U+0100.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([_BYTE_END_TOKEN])
    return backend
