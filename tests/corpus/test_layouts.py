"""Files and layouts of conversations and pairs, up to the messages that they mean."""

import csv
import gzip
import io
import json
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_core.data import json_records
from outlast_core.data.chat import examples
from outlast_core.data.chat.examples import read_entries, read_prompts
from outlast_core.data.chat.layouts import Example, conversation_of, pair_of, prompt_of
from tests.corpus.chats import lines, reply, system, user
from tests.corpus.jobs import put

Q1, A1, Q2, A2, BAD = 'Say "hi", 你好;\n\tplease', "Hi.", "Again\n1 + 1", "Hi,\n\nhi.", "No."
CHAT = [system("Be brief."), user(Q1), reply(A1), user(Q2), reply(A2)]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
TRANSCRIPT = f"\n\nHuman: {Q1}\n\nAssistant: {A1}\n\nHuman: {Q2}\n\nAssistant:"
ALPACA = {"instruction": "Again", "input": "1 + 1", "history": [[Q1, A1]], "system": "Be brief."}
WEATHER = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def sharegpt(messages):
    return [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in messages]


def read(name, content, layout=conversation_of):
    content = content if isinstance(content, bytes) else content.encode()
    entries = read_entries(name, io.BytesIO(content), layout)
    return [Example(**json.loads(entry.example)) for entry in entries]


def as_csv(records, write=json.dumps, **options):
    text = io.StringIO()
    table = csv.DictWriter(text, list(dict.fromkeys(key for r in records for key in r)), **options)
    table.writeheader()
    table.writerows(
        {k: v if isinstance(v, str) else write(v) for k, v in r.items()} for r in records
    )
    return text.getvalue()


def as_parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_struct_array(pa.array(records)), file)
    return file.getvalue()


FILES = {
    "a.jsonl": lines,
    "a.json": lambda records: json.dumps(records, indent=2),
    "a.jsonl.gz": lambda records: gzip.compress(lines(records).encode()),
    "a.parquet": as_parquet,
    "a.csv": as_csv,
    "pandas.csv": lambda records: as_csv(records, repr),
    "excel.CSV": lambda records: "\ufeffsep=;\nTitle\n" + as_csv(records, delimiter=";") + "\n \n",
    "a.tsv.gz": lambda records: gzip.compress(as_csv(records, delimiter="\t").encode()),
}
CONVERSATIONS = {
    "messages": {"messages": CHAT, "id": 7},
    "parts": {
        "messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    },
    "sharegpt": {"conversations": sharegpt(CHAT[1:]), "system": "Be brief."},
    "alpaca": {**ALPACA, "output": A2},
    "capitals": {"Messages ": CHAT},
    "copies": {"messages": CHAT, "prompt": Q1, "response": A2, "system": "Be brief."},
    "history": {"messages": [CHAT[0], *CHAT[3:]], "history": [[Q1, A1]]},
    "history apart": {"prompt": [CHAT[0], CHAT[3]], "history": [[Q1, A1]], "completion": A2},
    "history twice": {"prompt": CHAT[:-1], "history": CHAT[:3], "completion": A2},
    "references": {"messages": CHAT, "problem": Q1, "solution": "Greet.", "answer": "Hello"},
    "first reply": {"conversations": sharegpt(CHAT), "instruction": Q1, "response": A1},
}
PAIRS = {
    "explicit": {"prompt": CHAT[:-1], "chosen": [reply(A2)], "rejected": [reply(BAD)]},
    "in strings": {
        "prompt": json.dumps(CHAT[:-1]),
        "chosen": json.dumps([{"name": "bot", **reply(A2)}]),
        "rejected": repr(reply(BAD)),
    },
    "implicit": {"chosen": CHAT, "rejected": [*CHAT[:-1], reply(BAD)]},
    "both": {"prompt": Q1, "messages": CHAT, "chosen": CHAT, "rejected": [*CHAT[:-1], reply(BAD)]},
    "system apart": {"prompt": CHAT[:1], "chosen": CHAT[1:], "rejected": [*CHAT[1:-1], reply(BAD)]},
    "sharegpt": {
        "conversations": sharegpt(CHAT[:-1]),
        "chosen": sharegpt([reply(A2)])[0],
        "rejected": sharegpt([reply(BAD)])[0],
    },
    "alpaca": {**ALPACA, "chosen": A2, "rejected": BAD},
    "transcripts": {
        "system": "Be brief.",
        "chosen": f"{TRANSCRIPT} {A2}",
        "rejected": f"{TRANSCRIPT} {BAD}",
    },
    "open transcript": {
        "system": "Be brief.",
        "prompt": TRANSCRIPT,
        "chosen": f" {A2}",
        "rejected": f" {BAD}",
    },
    "openai": {
        "input": {"messages": CHAT[:-1]},
        "preferred_output": [reply(A2)],
        "non_preferred_output": [reply(BAD)],
    },
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_in_every_file_means_the_same(name):
    for record in CONVERSATIONS.values():
        found = read(name, FILES[name]([record] * 2))
        assert [(example.conversations, example.tools) for example in found] == [([CHAT], [])] * 2
        # No reply is only context.
        assert found[0].prompt_length <= 2
    for record in PAIRS.values():
        expected = Example([CHAT, [*CHAT[:-1], reply(BAD)]], [], 4)
        assert read(name, FILES[name]([record] * 2), pair_of) == [expected] * 2


@pytest.mark.parametrize("name", FILES)
def test_tools_are_the_same_from_openai_and_sharegpt(name):
    openai = [
        user("Q"),
        reply(None, tool_calls=[{"function": {**CALL, "arguments": '{"city": "Oslo"}'}}]),
        {"role": "tool", "content": "Rain"},
        reply("A"),
    ]
    turns = zip(
        ["human", "function_call", "observation", "gpt"],
        ["Q", json.dumps(CALL), "Rain", "A"],
        strict=True,
    )
    records = [
        {"messages": openai, "tools": [{"type": "function", "function": WEATHER}]},
        {
            "conversations": [{"from": f, "value": v} for f, v in turns],
            "tools": json.dumps([WEATHER]),
        },
    ]
    messages = [
        user("Q"),
        reply("", tool_calls=[{"id": "call00001", "type": "function", "function": CALL}]),
        {"role": "tool", "content": "Rain", "tool_call_id": "call00001", "name": "weather"},
        reply("A"),
    ]
    for record in records:
        assert read(name, FILES[name]([record])) == [Example([messages], records[0]["tools"])]


def test_parquet_adds_no_keys_to_a_calls_arguments():
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"a": 1}, {"b": "x"})]
    records = [{"messages": [user("Q"), reply("", tool_calls=call)]} for call in calls]
    assert read("a.parquet", as_parquet(records)) == read("a.jsonl", lines(records))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q\nC", "completion": "42"},
        {"prompt": [user("Q\nC")], "completion": [reply("42")]},
        {"question": "Q\nC", "answer": 42},
        {"input": "Q\nC", "output": "42"},
        {"instruction": "Q", "question": "C", "answer": "42"},
        {"instruction": "Q", "query": "C", "output": "42"},
        {"prompt": "Q\nC", "instruction": "Q", "input": "C", "completion": "42"},
        {"problem": "Q\nC", "solution": "42", "answer": "forty-two"},
        {"prompt": json.dumps([user("Q\nC")]), "completion": json.dumps([reply("42")])},
        *({"messages": [user("Q\nC")], key: "42"} for key in ("response", "completion", "output")),
        {"instruction": "Q", "context": "C", "response": "42"},
        {"instruction": "Q", "input": "C", "output": "42", "prompt": "### Instruction: Q ..."},
        {"instruction": "Q\nC", "response": "42", "prompt": "### Q\nC\n### 42"},
        {"instruction": "Q\nC", "question": "Q\nC", "output": "42"},
        {"instruction": "Q\nC", "question": "C", "response": "42"},
        {"instruction": "Q", "question": "C", "input": "C", "context": "C", "output": "42"},
        {"prompt": "Q\nC", "input": "Q\nC", "completion": "42"},
        {"Context": "Q\nC", "Response": "42"},
        {"question": "Q\nC", "solution": "42", "answer": "forty-two"},
        {"prompt": "Q\nC", "response": "42", "answer": "forty-two"},
        {"question": "Q\nC", "output": "42", "response": "42"},
        {"problem": "Q\nC", "solution": "", "answer": "42"},
        {"instruction": "Q\nC", "input": float("nan"), "output": "42", "history": None},
    ],
)
def test_a_prompt_and_its_reply(record):
    assert conversation_of(record) == Example([[user("Q\nC"), reply("42")]], [], 1)


@pytest.mark.parametrize(
    ("asked", "prompt"),
    [
        ({"prompt": "Q", "input": "Q"}, "Q"),
        ({"prompt": "Answer: What is 2 + 2?", "input": "What is 2 + 2?"}, "Answer: What is 2 + 2?"),
        ({"instruction": "Is 2 above this?", "input": "2"}, "Is 2 above this?\n2"),
        ({"instruction": "Q", "prompt": "### Q ### A"}, "Q"),
        ({"context": [user("Q")]}, "Q"),
        ({"input": json.dumps([user("Q")])}, "Q"),
    ],
)
def test_a_prompt_is_the_same_for_every_use(asked, prompt):
    assert prompt_of(asked).conversations == [[user(prompt)]]
    chats = [[user(prompt), reply(text)] for text in "AB"]
    assert conversation_of({**asked, "response": "A"}).conversations == chats[:1]
    assert pair_of({**asked, "chosen": "A", "rejected": "B"}).conversations == chats


def test_a_prompt_alone_needs_no_reply():
    record = {"question": "Q", "solution": "A", "response": "B", "output": '[{"role": "user", "c'}
    assert prompt_of(record).conversations == [[user("Q")]]


@pytest.mark.parametrize("name", FILES)
def test_no_prompt_is_guessed_beside_unread_messages(name):
    record = {"trajectory": sharegpt([user("Q")]), "chosen": "Step 1: A", "rejected": "Step 1: B"}
    with pytest.raises(InputError, match="'trajectory' holds messages"):
        read(name, FILES[name]([record]), pair_of)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "P", "question": "Q", "answer": "A"}, "both prompt and question"),
        ({"prompt": "P", "instruction": "I", "completion": "A"}, "both prompt and instruction"),
        ({"prompt": [user("Q")], "context": "C", "completion": "A"}, "both prompt and context"),
        ({"instruction": "I", "output": "A", "response": "B"}, "both output and response"),
        ({"messages": CHAT, "response": "Another"}, "both messages and response"),
        ({"messages": CHAT, "instruction": "Rhyme"}, "both messages and instruction"),
        ({"messages": CHAT, "conversations": [user("X")]}, "both messages and conversations"),
        ({"messages": CHAT, "system": "Be long."}, "system differs"),
        ({**PAIRS["implicit"], "prompt": "Another"}, "both chosen and prompt"),
        ({**PAIRS["sharegpt"], "question": "Another"}, "both conversations and question"),
        ({"prompt": '[{"role": "user", "con', "completion": "A"}, "starts as messages do"),
        ({"text": "<|im_start|>user"}, "templated text"),
    ],
)
def test_no_text_is_passed_over(record, message):
    with pytest.raises(InputError, match=message):
        (pair_of if "chosen" in record else conversation_of)(record)


@pytest.mark.parametrize(("weight", "fields"), [("0", {"weight": 0}), ("1", {}), (np.nan, {})])
def test_a_weight_as_tables_write_it(weight, fields):
    example = conversation_of({"messages": [reply("A", weight=weight)]})
    assert example.conversations == [[reply("A", **fields)]]


@pytest.mark.parametrize(
    "rows",
    [
        [("Q", "A"), ('"Hi" he said', '"Yes"'), ("Q", "A")],
        [('"open', "A"), ('a 5" nail', "B")],
        [('Say "hi"', '"Hi"')],
        [("Empty?", '""'), ("Quote it", '"it"'), ('Say "hi"', "hi")],
    ],
)
def test_a_tsv_may_have_bare_quotes_or_those_of_csv(rows):
    bare = "prompt\tcompletion\n" + "".join(f"{a}\t{b}\n" for a, b in rows)
    records = [{"prompt": a, "completion": b} for a, b in rows]
    for text in bare, as_csv(records, delimiter="\t"):
        assert read("a.tsv", text) == list(map(conversation_of, records))
    assert read("a.tsv", f"messages\n{json.dumps(CHAT)}\n") == [Example([CHAT], [])]


def test_plain_strings_share_their_prompt():
    pair = pair_of({"chosen": "Colour?\nIt is blue.", "rejected": "Colour?\nIt is green."})
    assert pair.conversations == [
        [user("Colour?"), reply(f"It is {c}.")] for c in ("blue", "green")
    ]
    pair = pair_of({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    assert pair.conversations[1] == [user("The sky is"), reply("black.")]


def test_a_reply_that_looks_like_json_stays_text():
    request = json.dumps({"model": "x", "messages": [user("Hi")]})
    texts = '[{"role": "admin", "content": 1}]', request, json.dumps(reply("Hi")), request[14:-4]
    for name, text in product(FILES, texts):
        (example,) = read(name, FILES[name]([{"prompt": "Q", "completion": text}]))
        assert example.conversations == [[user("Q"), reply(text)]]
    chats = [[user(request), reply(request)], [user(request), reply("B")]]
    assert conversation_of({"input": request, "output": request}).conversations == chats[:1]
    assert pair_of({"prompt": request, "chosen": request, "rejected": "B"}).conversations == chats


def test_messages_as_numpy_prints_them():
    messages = [user("It's {a} {b}"), reply('"} {"'), user("Q"), reply("A\\")]
    (example,) = read("a.csv", as_csv([{"messages": messages}], lambda v: str(np.array(v))))
    assert example.conversations == [messages]


def test_spaces_after_commas_are_not_text():
    (example,) = read("a.csv", 'prompt, "completion"\nQ, "A, B"\n')
    assert example.conversations == [[user("Q"), reply("A, B")]]


def test_prompts_lack_the_last_reply(tmp_path):
    records = [*CONVERSATIONS.values(), *PAIRS.values(), ALPACA, {"messages": CHAT[:-1]}]
    prompts = list(read_prompts(str(put(tmp_path / "a.jsonl", lines(records)))))
    assert prompts == [(CHAT[:-1], [])] * len(records)


GOOD = lines([{"prompt": "Q", "completion": "A"}])
WRONG = {
    "role": (
        "a.jsonl",
        GOOD + '{"messages": [{"role": "x"}]}',
        r"line 2: messages\[0\] has the role",
    ),
    "content": ("a.json", '[{"messages": [{"role": "user"}]}]', "item 1: .* has no content"),
    "image": (
        "a.jsonl",
        lines([{"messages": [user([{"type": "image_url"}])]}]),
        "line 1: .*only text",
    ),
    "fields": ("a.jsonl", '{"text": "x"}', "line 1: its fields are 'text', and it needs messages"),
    "pair": ("a.jsonl", lines([PAIRS["alpaca"]]), "line 1: .*pairs are for a DPOJob"),
    "two replies": ("a.jsonl", '{"query": "", "output": "a", "response": "b"}', "line 1: both"),
    "number": ("a.jsonl", '{"prompt": "Q", "completion": 1.50}', "line 1: completion is 1.5, not"),
    "history": ("a.jsonl", '{"prompt": "", "output": "", "history": [["a"]]}', "line 1: history"),
    "weight": ("a.jsonl", lines([{"messages": [reply("A", weight=0.5)]}]), "line 1: .*weight"),
    "call": (
        "a.jsonl",
        '{"conversations": [{"from": "function_call", "value": "f(1)"}]}',
        "line 1: .*tool call is a string that is not JSON",
    ),
    "surrogate": ("a.jsonl", r'{"prompt": "a\ud800", "output": ""}', "line 1: .*surrogate"),
    "messages": (
        "a.jsonl",
        lines([{"messages": CHAT * 401}]),
        "line 1: .*more than 2,000 messages",
    ),
    "cells": ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells"),
    "quote": ("a.csv", 'prompt,completion\na,"b\n', "line 2: not valid CSV"),
    "either quotes": ("a.tsv", 'prompt\tcompletion\nQ\tA\nQ\t"A"\n', "line 3: the quotes in"),
    "two rows or one": ("a.tsv", 'prompt\tcompletion\n"a\tA\n5"\tB\n', "line 2: the quotes in"),
    "nul": ("a.csv", "prompt,completion\nQ\0,A\n", "line 2: has a NUL"),
    "fence": ("a.json", "```json\n[]", "line 1, .* at '```json'"),
    "columns": ("a.csv", "prompt,Prompt,completion\n", "line 1: two columns have one name"),
    "latin-1": ("a.csv", b"prompt,completion\ncaf\xe9,a\n", "line 2: is not UTF-8"),
    "cell": ("a.csv", "messages\n\"[{'role': 'user'\"\n", "line 2: messages is not JSON"),
    "row": ("a.parquet", as_parquet([{"prompt": "Q", "reply": "A"}]), "row 1: .*'prompt', 'reply'"),
    "two arrays": ("a.json", "[]\n[]", "line 2, column 1: not valid JSON"),
    "cut array": ("a.json", "[" + GOOD, "line 2, column 1: not valid JSON"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_record_is_named(kind):
    name, content, message = WRONG[kind]
    with pytest.raises(InputError, match=f"^{name}, {message}"):
        read(name, content)


def test_wrong_pairs_and_files_are_named(monkeypatch):
    with pytest.raises(InputError, match="single conversations are for an SFTJob"):
        read("a.jsonl", GOOD, pair_of)
    with pytest.raises(InputError, match=r"'task', .* needs a prompt"):
        pair_of({"task": "Q", "chosen": "Yes", "rejected": "No"})
    with pytest.raises(InputError, match="needs a header"):
        read("a.csv", "Q,A\n")
    with pytest.raises(InputError, match="is not named as JSON"):
        read("a.txt", GOOD)
    monkeypatch.setattr(examples, "MAX_RECORD_CHARACTERS", 200)
    for name, write in FILES.items():
        with pytest.raises(InputError, match="more than 200 characters"):
            read(name, write([{"prompt": "Q" * 201, "completion": "A"}]))


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=6
)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.text(), VALUES), max_size=5), st.integers(1, 40), st.data())
def test_an_array_is_read_as_json_reads_it_wherever_its_blocks_end(records, block, data):
    def streamed(text):
        return [r for _, r in json_records.json_records("a", io.BytesIO(text.encode()), 10**6)]

    text = json.dumps(records, indent=data.draw(st.sampled_from([None, 1])))
    cut = text[: data.draw(st.integers(1, len(text) - 1))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_BLOCK", block)
        assert streamed(text) == records
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(cut)
        place = f"line {expected.value.lineno}, column {expected.value.colno}:"
        with pytest.raises(InputError, match=place):
            streamed(cut)
