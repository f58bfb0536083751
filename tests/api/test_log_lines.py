import json

import pytest

from outlast_api import log_lines
from outlast_api.log_lines import LINE_BYTES, LogLine, readable_end
from outlast_api.redaction import Redactor

SECRET = 'hu"sh\\\té\x01hush'


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setattr(log_lines, "redact", Redactor({"HF_TOKEN": SECRET}))


def encoded(message, **fields):
    return LogLine(time=0, node="head", message=message, **fields).encode()


def test_a_secret_that_json_would_escape_is_masked():
    line = encoded(f'{SECRET} "https://host/a?sig=hush"\n{json.dumps(SECRET)}')
    assert json.loads(line)["message"] == '*** "https://host/a?sig=***"\n"***"'


@pytest.mark.parametrize("filler", ["x", "\x00", "\n", "鲸", f"{SECRET} some words "])
@pytest.mark.parametrize("times", [LINE_BYTES - 20, 10 * LINE_BYTES])
def test_a_long_message_keeps_both_ends_in_one_bounded_line(filler, times):
    line = encoded(f"first {filler * times} last")
    words = json.loads(line)["message"].split()
    assert (words[0], "[cut]" in words, words[-1]) == ("first", True, "last")
    assert (len(line) <= LINE_BYTES, line.count(b"\n")) == (True, 1)
    assert "h" not in "".join(words)


def test_the_end_of_a_log_is_readable_wherever_it_starts():
    error = 'Traceback:\n  File "a.py"\nKeyError: 1'
    log = (encoded(error) + encoded("gone", reason="NodeLost") + b"Killed").decode()
    rest = "\nNodeLost: gone\nKilled"
    assert readable_end(log) == readable_end(log[9:]) == error + rest
    for start in range(log.index("Traceback"), log.index("KeyError")):
        assert readable_end(log[start:]).endswith(f"KeyError: 1{rest}")
    assert readable_end("plain\\n text") == "plain\\n text"
