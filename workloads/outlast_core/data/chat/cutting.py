"""Fits samples to the sequence length. A cut adds no stop token, which would teach a false stop."""

import numpy as np

from outlast_core.data.chat import outcomes
from outlast_core.data.chat.outcomes import DroppedError
from outlast_core.data.samples import Conversation, Sample


def fitted(sample: Sample, length: int) -> tuple[Sample, str | None]:
    """With how it was cut, if it was. Raises DroppedError."""
    if _is_a_tie(sample):
        raise DroppedError(outcomes.SAME_REPLIES)
    too_long = [conversation for conversation in sample if len(conversation.tokens) > length]
    if not too_long:
        return sample, None
    short = tuple(_cut(conversation, length) for conversation in sample)
    if _is_a_tie(short):
        raise DroppedError(outcomes.SAME_ONCE_CUT)
    is_in_a_reply = any(long.is_target[length - 1 : length + 1].all() for long in too_long)
    return short, outcomes.REPLY_CUT if is_in_a_reply else outcomes.LATER_TURNS_CUT


def _cut(conversation: Conversation, length: int) -> Conversation:
    targets = np.flatnonzero(conversation.is_target[:length])
    if not len(targets):
        raise DroppedError(outcomes.PROMPT_TOO_LONG)
    end = targets[-1] + 1
    return Conversation(conversation.tokens[:end], conversation.is_target[:end])


def _is_a_tie(sample: Sample) -> bool:
    return len(sample) == 2 and np.array_equal(sample[0].tokens, sample[1].tokens)
