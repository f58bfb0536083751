"""Recognises a text that has been through a chat template, which would then be applied twice."""

import re

from outlast_core.data.chat.dialect import Dialect
from outlast_core.data.chat.messages import Message

# How other models' templates begin. A file is often made for one model and used for another.
_FIRST_TURN = re.compile(
    r"""(<s>|<bos>|<\|begin_of_text\|>|<｜begin▁of▁sentence｜>)?\s*
    (<\|im_start\|>(system|user) | <\|start_header_id\|>(system|user) | <start_of_turn>user
    | <\|(system|user)\|> | <｜User｜> | \[INST\].*\[/INST\])""",
    re.VERBOSE | re.DOTALL,
)


def templated_part(messages: list[Message], dialect: Dialect, stops: list[str]) -> str | None:
    """The end of a message that shows it. One that only mentions a special token is fine."""
    for entry in messages:
        text = entry["content"].strip()
        if entry["role"] == "assistant":
            if text.endswith(tuple(stops)):
                return f"a reply ends in {text[-40:]!r}"
        elif entry["role"] != "tool" and (_FIRST_TURN.match(text) or _is_framed(text, dialect)):
            return f"a prompt is {text!r:.60}"
    return None


def _is_framed(text: str, dialect: Dialect) -> bool:
    before, after = dialect.before_prompt, dialect.after_prompt
    if not before or before not in text:
        return False
    # A plain `User:` opens many a prompt, and needs the call for a reply to confirm it.
    has_token = any(token in before for token in dialect.turn_tokens)
    return (has_token and text.startswith(before)) or (bool(after) and text.endswith(after))
