"""The chat template, and the tokens that it names, as a model's folder gives them."""

import json
from dataclasses import dataclass
from typing import Any

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.files import current_version, first_reading
from outlast_core.data.tokenizer import MAX_TOKENIZER_BYTES, JobTokenizer

DEEPSEEK_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message['role'] == 'system' %}{{ message['content'] + '\\n\\n' }}"
    "{% elif message['role'] == 'user' %}{{ 'User: ' + message['content'] + '\\n\\n' }}"
    "{% elif message['role'] == 'assistant' %}{{ 'Assistant: ' + message['content'] + eos_token }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
_TOKEN_NAMES = ("bos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class ChatSettings:
    template: str | None
    tokens: dict[str, str]
    """Such as `bos_token`. There is always an `eos_token`."""

    def as_config(self) -> dict[str, str]:
        """Keys of tokenizer_config.json."""
        return {**self.tokens, **({"chat_template": self.template} if self.template else {})}


def read_settings(
    tokenizer: JobTokenizer, folders: list[str], template: str | None = None
) -> ChatSettings:
    """A given `template` comes first, and then what an earlier folder says."""
    backend, info = tokenizer.backend, tokenizer.info
    tokens: dict[str, str] = {}
    with first_reading("spec.model.tokenizer"):
        for folder in folders:
            config = _object(folder, "tokenizer_config.json")
            template = template or _template(folder, config)
            named = _object(folder, "special_tokens_map.json") | config
            for name in _TOKEN_NAMES:
                token = named.get(name)
                token = token.get("content") if isinstance(token, dict) else token
                if isinstance(token, str) and backend.token_to_id(token) is not None:
                    tokens.setdefault(name, token)
    if info.begin_id is not None:
        tokens.setdefault("bos_token", tokenizer.spelling(info.begin_id))
    return ChatSettings(template, {**tokens, "eos_token": tokenizer.spelling(info.end_id)})


def _template(folder: str, config: dict[str, Any]) -> str | None:
    given: Any = (
        _text(folder, "chat_template.jinja")
        or config.get("chat_template")
        or _object(folder, "chat_template.json").get("chat_template")
    )
    if not given:
        return None
    for_tools = _text(folder, "additional_chat_templates/tool_use.jinja")
    if isinstance(given, str):
        return _either(given, for_tools)
    try:
        named = given if isinstance(given, dict) else {t["name"]: t["template"] for t in given}
        return _either(named["default"] + "", for_tools or named.get("tool_use"))
    except KeyError, TypeError, AttributeError:
        raise InputError(
            f"{folder} has no default chat template; repair it, or set spec.model.chatTemplate"
        ) from None


def _either(default: str, for_tools: str | None) -> str:
    """`transformers` takes the template named tool_use for a conversation with tools."""
    if not for_tools:
        return default
    first, second = (text.removesuffix("\n") for text in (for_tools, default))
    return f"{{% if tools +%}}{first}{{%+ else +%}}{second}{{%+ endif %}}"


def _object(folder: str, name: str) -> dict[str, Any]:
    try:
        return {**json.loads(_text(folder, name) or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{folder}/{name} is not a JSON object ({error}); repair it") from None


def _text(folder: str, name: str) -> str | None:
    uri = storage.join(folder, name)
    try:
        if current_version(uri).size > MAX_TOKENIZER_BYTES:
            raise InputError(f"{uri} is larger than {MAX_TOKENIZER_BYTES >> 20} MiB")
        return storage.read(uri).decode("utf-8-sig")
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise InputError(f"{uri} is not UTF-8 text; save it as UTF-8") from None
