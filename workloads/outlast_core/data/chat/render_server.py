"""The process that runs a chat template.

Jinja's sandbox keeps a template from files and modules, but only a process can be kept from
endless work and memory. It reads lines of JSON: a `Setup`, and then lists of examples. It answers
the setup, and each example, with a line.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from outlast_api.errors import InputError
from outlast_core.data.chat.formatter import Formatter, Setup
from outlast_core.data.chat.layouts import Example
from outlast_core.data.chat.outcomes import DroppedError

_MEMORY_BYTES = 2 * 2**30
# Each reply costs a rendering of all the messages before it.
_SECONDS_FOR_A_PAIR_OF_MESSAGES = 1e-4
# What a template may write for a record, as a multiple of the record and beyond that.
_GROWTH, _OWN_CHARACTERS = 16, 2**17

Answer = dict[str, Any]


class _Server:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def serve(self) -> None:
        setup = Setup(**json.loads(sys.stdin.buffer.readline()))
        self._answer(partial(self._start, setup), 0)
        for line in sys.stdin.buffer:
            wants_prompts, examples = json.loads(line)
            for fields in examples:
                example = Example(**fields)
                work = partial(self._prompt if wants_prompts else self._sample, example)
                self._answer(work, max(map(len, example.conversations)))

    def _start(self, setup: Setup) -> Answer:
        self._formatter = Formatter(setup)
        return {"stops": self._formatter.stop_tokens, "controls": self._formatter.control_tokens}

    def _prompt(self, example: Example) -> Answer:
        text = self._formatter.prompt(example.conversations[0], example.tools)
        return _bounded([[text]], example)

    def _sample(self, example: Example) -> Answer:
        texts, is_whole = self._formatter.sample(example)
        return _bounded(texts, example) | {"whole": is_whole}

    def _answer(self, work: Callable[[], Answer], messages: int) -> None:
        # The timer counts CPU time, so a busy machine changes no result. Its signal kills.
        allowance = self._seconds + _SECONDS_FOR_A_PAIR_OF_MESSAGES * messages**2
        signal.setitimer(signal.ITIMER_PROF, allowance)
        try:
            answer = work()
        except DroppedError as error:
            answer = {"dropped": error.reason, "detail": error.detail}
        except InputError as error:
            answer = {"error": str(error)}
        except MemoryError:
            answer = {"error": "the chat template failed with MemoryError"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(json.dumps(answer, ensure_ascii=False).encode(errors="replace"))
        sys.stdout.buffer.write(b"\n")
        sys.stdout.buffer.flush()


def _bounded(texts: list[list[str]], example: Example) -> Answer:
    size = sum(len(piece) for pieces in texts for piece in pieces)
    if size > _OWN_CHARACTERS and size > _OWN_CHARACTERS + _GROWTH * len(repr(example)):
        raise InputError(f"the chat template makes {size:,} characters of it, which is too many")
    return {"texts": texts}


if __name__ == "__main__":
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _Server(float(sys.argv[1])).serve()
