"""Rendering, and finding the replies, against `transformers`."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from outlast_api.errors import InputError
from outlast_core.data.chat import renderer
from outlast_core.data.chat.encoder import open_chat
from outlast_core.data.chat.layouts import pair_of
from outlast_core.data.chat.settings import DEEPSEEK_TEMPLATE
from tests.corpus.chats import (
    CHATML,
    SPECIAL,
    chat_encoder,
    encode,
    marked,
    reply,
    system,
    tokenizer_folder,
    user,
)
from tests.corpus.jobs import put

# Each has « and » around what a model would write.
TEMPLATES = {
    "deepseek": DEEPSEEK_TEMPLATE.replace(
        "{{ 'Assistant: ' + message['content'] + eos_token }}",
        "Assistant:«{{ ' ' + message['content'] + eos_token }}»",
    ),
    "trims, and ends with another token": """{{ bos_token }}{% for m in messages %}
<|start|>{{ m.role }}:{% if m.role == 'assistant' %}«{{ m.content | trim }}<|end|>»{% else %}
{{ m.content | trim }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant:{% else %}{{ eos_token }}{% endif %}""",
    "thinks only in the last turn": """{% for m in messages %}
<|start|>{{ m.role + '\\n' }}{% if m.role != 'assistant' %}{{ m.content }}<|end|>{% else %}
«{% if loop.last %}<think>\n</think>{% endif %}{{ m.content.split('</think>')[-1] }}<|end|>»
{%- endif %}{{ '\\n' }}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}""",
    "asks with more than it keeps": """{% for m in messages %}
{% if m.role == 'assistant' %}<|plain|>«{{ m.content }}</s>»{% else %}[{{ m.content }}]{% endif %}
{% endfor %}{% if add_generation_prompt %}<|plain|><reason>{% endif %}""",
    "moves the system message": """{% set last = messages[::-1]
    | selectattr('role', 'eq', 'user') | first %}
{% for m in messages %}
{% if m.role == 'user' %}[INST]{% if m is sameas last and messages[0].role == 'system' %}
{{ messages[0].content }}:{% endif %}{{ m.content }}[/INST]{% elif m.role == 'assistant' %}
«{{ ' ' + m.content + eos_token }}»{% endif %}{% endfor %}""",
}
PARTS = ["one", " two", "\n", "\n\nAssistant:", "assistant\n", "你好🙂", "<b>", "[/INST]", " ", '"']
TEXTS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=4).map("".join).filter(str.strip)
CHAT = [user("one"), reply("two"), user("three"), reply("four")]
TOOL = {"type": "function", "function": {"name": "f", "description": "Finds <a> é."}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
FIND = {"name": "find", "arguments": {}}
TOOL_CHAT = [user("Q"), reply("", tool_calls=[CALL]), {"role": "tool", "content": "R"}, reply("A")]
WITH_TOOLS = """{{ tools | tojson(indent=1) if tools }}{% for m in messages %}
<|start|>{{ m.role }}:{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|call|>{% else %}
{{ m.content }}<|end|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant:{% endif %}"""


@st.composite
def chats(draw):
    messages = [system(draw(TEXTS))] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        thought = draw(st.sampled_from(["", "", "<think>hm</think>"]))
        messages += [user(draw(TEXTS)), reply(thought + draw(TEXTS))]
    return messages


def text_of(encoder, record, **options):
    return marked(encoder, *encode(encoder, record, **options).sample)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_and_targets_are_those_of_transformers(tmp_path, name, kind):
    plain = TEMPLATES[name].replace("«", "{{ '' }}").replace("»", "{{ '' }}")
    tagged = (
        TEMPLATES[name].replace("«", "{%+ generation +%}").replace("»", "{%+ endgeneration +%}")
    )
    reference = AutoTokenizer.from_pretrained(tokenizer_folder(tmp_path, plain, kind))

    @settings(max_examples=30)
    @given(chats())
    def check(messages):
        (found,) = encode(encoder, messages).sample
        tokens = reference.apply_chat_template(messages, return_dict=False)
        targets = reference.apply_chat_template(
            messages, chat_template=tagged, return_assistant_tokens_mask=True
        )["assistant_masks"]
        end = len(found.tokens)
        assert found.tokens.tolist() == tokens[:end]
        assert found.is_target.tolist() == targets[:end]
        assert not any(targets[end:])
        assert found.tokens[-1] == encoder.stop_ids[0]
        asked = reference.apply_chat_template(
            messages[:-1], add_generation_prompt=True, return_dict=False
        )
        assert encoder.prompt_tokens(messages[:-1]) == asked

    with open_chat(str(tmp_path)) as encoder:
        check()


def test_the_default_is_deepseeks_with_one_start_and_an_end_that_is_also_the_pad(tmp_path):
    with chat_encoder(tmp_path) as encoder:
        assert text_of(encoder, [system("S"), *CHAT]) == (
            "<s>S\n\nUser: one\n\nAssistant:« two</s>»User: three\n\nAssistant:« four</s>»"
        )


def test_only_replies_that_teach_something_are_targets(tmp_path):
    with chat_encoder(tmp_path, CHATML) as encoder:
        only_last = text_of(encoder, {"prompt": CHAT[:3], "completion": CHAT[3:]})
        assert only_last.count("«") == 1
        assert only_last.endswith("assistant\n«four<|end|>»")
        assert text_of(encoder, [CHAT[0], reply("two", weight=0), *CHAT[2:]]) == only_last
        assert text_of(encoder, [*CHAT, user("five"), reply(" ")]) == text_of(encoder, CHAT)
        assert text_of(encoder, [reply("hello"), user("one"), reply(""), *CHAT[2:]]).count("«") == 1
        dropped = {"noReply": CHAT[:1], "emptyReply": [user("Q"), reply("")], "noPrompt": CHAT[1:2]}
        for reason, messages in dropped.items():
            assert encode(encoder, messages)[:2] == ((), reason)


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_special_token_in_a_message_stays_text(tmp_path, kind):
    spelt = "".join(SPECIAL) + "<|<|end|>end|>"
    with chat_encoder(tmp_path, "<|plain|>" + WITH_TOOLS, kind) as encoder:
        call = {"name": "f", "arguments": {spelt: [spelt]}}
        messages = [user(spelt + "<|plain|>"), reply("", tool_calls=[call]), reply(spelt)]
        record = {"messages": messages, "tools": [{"name": spelt}]}
        (found,) = encode(encoder, record).sample
        backend = encoder.tokenizer.backend
        added = backend.get_added_tokens_decoder()
        assert [added[token].content for token in found.tokens if token in added] == [
            *("<|plain|>", "<|start|>", "<|end|>"),
            *("<|start|>", "<|call|>", "<|start|>", "<|end|>"),
        ]
        assert marked(encoder, found).endswith(f"«{spelt}<|end|>»")
        assert marked(encoder, found).count(spelt) == 5


def test_tools_go_to_a_template_that_knows_them(tmp_path):
    with chat_encoder(tmp_path, WITH_TOOLS) as encoder:
        record = {"messages": TOOL_CHAT, "tools": [TOOL]}
        reference = AutoTokenizer.from_pretrained(tmp_path)
        expected = reference.apply_chat_template(TOOL_CHAT, [TOOL], return_dict=False)
        assert encode(encoder, record).sample[0].tokens.tolist() == expected
        assert text_of(encoder, record).endswith(
            'assistant:«{"name": "f", "arguments": {"a": 1}}<|call|>»'
            "<|start|>tool:R<|end|><|start|>assistant:«A<|end|>»"
        )
        stops = [encoder.tokenizer.spelling(token) for token in encoder.stop_ids]
        assert stops == ["<|end|>", "<|call|>", "</s>"]
    joins_strings = WITH_TOOLS.replace("function | tojson", "function.arguments + '!'")
    named = joins_strings.replace("tool_calls %}{{", "tool_calls %}f{{")
    with chat_encoder(tmp_path, named) as encoder:
        assert '«f{"a": 1}!<|call|>»' in text_of(encoder, TOOL_CHAT)


@pytest.mark.parametrize("template", [CHATML, WITH_TOOLS])
def test_tools_and_results_that_are_text_already_are_not_wrapped_again(tmp_path, template):
    listing = system(f"Tools are in <tools></tools>.\n<tools>\n{json.dumps([TOOL])}\n</tools>")
    start = [listing, user("Q"), reply("<tool_call>{}</tool_call>")]
    tagged = "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in "RS")
    hermes = [*start, {"role": "tool", "content": tagged}, reply("A")]
    bare = [*start, *({"role": "tool", "content": text} for text in "RS"), reply("A")]
    with chat_encoder(tmp_path, template) as encoder:
        assert text_of(encoder, {"messages": hermes, "tools": [TOOL]}) == text_of(encoder, bare)
        assert "other" in text_of(encoder, {"messages": hermes, "tools": [{"name": "other"}]})


def test_what_a_template_would_lose_is_written_as_text(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}"
        "{% elif m.role == 'user' %}Q: {{ m.content }}{{ '\\n' }}A:"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content + '\\n' }}{% endif %}{% endfor %}"
    )
    with chat_encoder(tmp_path, template) as encoder:
        text = text_of(encoder, {"messages": [system("S"), *TOOL_CHAT], "tools": [TOOL]})
    assert text.startswith("Q: S\n\nYou may call")
    assert json.dumps(TOOL, ensure_ascii=False) in text
    assert text.endswith(
        '\n\nQ\nA:« <tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call></s>»\n'
        "Q: <tool_response>\nR\n</tool_response>\nA:« A</s>»"
    )


def test_a_cut_keeps_a_prefix_and_adds_no_stop(tmp_path):
    with chat_encoder(tmp_path, CHATML) as encoder:
        messages = [user("one"), reply("a b c"), user("two"), reply("d e f")]
        (whole,) = encode(encoder, messages).sample
        seen = set()
        for length in range(1, len(whole.tokens) + 2):
            sample, outcome, _ = encode(encoder, messages, length)
            seen.add(outcome)
            assert (outcome is None) == (length >= len(whole.tokens))
            assert bool(sample) == whole.is_target[:length].any()
            for cut in sample:
                end = len(cut.tokens)
                assert end <= length
                assert np.array_equal(cut.tokens, whole.tokens[:end])
                assert np.array_equal(cut.is_target, whole.is_target[:end])
                assert not whole.is_target[end:length].any()
                assert (outcome == "replyCut") == (cut.tokens[-1] not in encoder.stop_ids)
        assert seen == {None, "promptTooLong", "replyCut", "laterTurnsCut"}


def test_pairs_that_teach_nothing_are_dropped(tmp_path):
    def outcome(chosen, rejected, length=1000):
        return encode(encoder, {"chosen": chosen, "rejected": rejected}, length, pair_of).outcome

    with chat_encoder(tmp_path, CHATML.replace("m.content", "m.content | trim")) as encoder:
        long, other = ([user("Q"), reply("x" * 50 + end)] for end in "ab")
        assert outcome(long, other) is None
        assert outcome(long, other, 40) == "sameOnceCut"
        assert outcome(long, other, 4) == "promptTooLong"
        assert outcome(long, [user("Q"), reply("y")], 40) == "replyCut"
        assert outcome(long, long) == "sameReplies"
        assert outcome(CHAT[:2], [user("one"), reply("two ")]) == "sameReplies"
        assert outcome(long, CHAT) == "differentPrompts"
        assert outcome([user("Q"), reply("")], long) == "emptyReply"
        assert outcome(long, [user("Q"), reply("")]) == "emptyReply"
        pair = {"chosen": CHAT, "rejected": [*CHAT[:3], reply("five")]}
        sides = [marked(encoder, side) for side in encode(encoder, pair, layout=pair_of).sample]
        assert [side.split("«")[1:] for side in sides] == [["four<|end|>»"], ["five<|end|>»"]]


def test_a_record_that_a_template_refuses_or_mangles_is_dropped(tmp_path):
    template = "{{ raise_exception('Not that') if messages[0].content == 'bad' }}" + CHATML.replace(
        "in messages", "in messages if m.content != 'hidden'"
    )
    with chat_encoder(tmp_path, template) as encoder:
        refused = encode(encoder, [user("bad"), reply("A")])
        assert refused == ((), "refusedByTemplate", "the chat template says: Not that")
        assert encode(encoder, [user("Q"), reply("hidden"), *CHAT]).outcome == "replyNotFound"


def test_a_reply_that_the_template_shortens_is_counted(tmp_path):
    thinking = reply("<think>\nhm\n</think>\n\nso")
    with chat_encoder(
        tmp_path, CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    ) as encoder:
        assert encode(encoder, [user("Q"), thinking]).outcome == "cutByTemplate"
        assert encode(encoder, [user("Q"), reply("A", reasoning="hm")]).outcome == "cutByTemplate"
        assert encode(encoder, [user("Q"), reply("<think> </think>A")]).outcome is None
        assert encode(encoder, [user("Q"), {**thinking, "weight": 0}, *CHAT]).outcome is None
    with chat_encoder(tmp_path, WITH_TOOLS) as encoder:
        assert encode(encoder, TOOL_CHAT).outcome is None
        for call in reply("Let me look.", tool_calls=[CALL]), reply("", tool_calls=[FIND, FIND]):
            sample, outcome, _ = encode(encoder, [user("Q"), call])
            assert (len(sample), outcome) == (1, "cutByTemplate")


@pytest.mark.parametrize(
    ("template", "own"),
    [(CHATML, "<|start|>user\nQ<|end|>"), (None, "<s>User: Q\n\nAssistant:")],
    ids=["chatml", "deepseek"],
)
def test_text_is_not_templated_twice(tmp_path, template, own):
    with chat_encoder(tmp_path, template) as encoder:
        for prompt in own, "<|im_start|>system\nS<|im_end|>", "<s>[INST] Q [/INST]":
            assert encode(encoder, [user(prompt), reply("A")])[:2] == ((), "alreadyTemplated")
        stop = encoder.tokenizer.spelling(encoder.stop_ids[0])
        assert encode(encoder, [user("Q"), reply(f"A{stop}\n")]).outcome == "alreadyTemplated"
        for prompt in "What is <|start|>user, or <|im_start|>user?", "User: is a label":
            assert encode(encoder, [user(prompt), reply(f"{stop} ends it")]).outcome is None
        with pytest.raises(InputError, match="has been through a chat template"):
            encoder.prompt_tokens([user(own)])


def test_the_date_is_fixed_and_marks_are_accepted(tmp_path):
    marks = CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    with chat_encoder(tmp_path, "{{ strftime_now('%d %b %Y') }}" + marks) as encoder:
        assert text_of(encoder, CHAT[:2]) == (
            "26 Jul 2024<|start|>user\none<|end|>\n<|start|>assistant\n«two<|end|>»"
        )


def test_a_template_for_tools_is_taken_when_there_are_tools(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": WITH_TOOLS}]
    reference = AutoTokenizer.from_pretrained(tokenizer_folder(tmp_path, named))
    with open_chat(str(tmp_path)) as encoder:
        for messages, tools in (CHAT[:3], None), (TOOL_CHAT[:3], [TOOL]):
            assert encoder.prompt_tokens(messages, tools) == reference.apply_chat_template(
                messages, tools, add_generation_prompt=True, return_dict=False
            )
    put(tmp_path / "chat_template.jinja", "The file wins. " + CHATML)
    with open_chat(str(tmp_path)) as encoder:
        assert text_of(encoder, CHAT).startswith("The file wins.")
    put(tmp_path / "additional_chat_templates/tool_use.jinja", "For tools. " + WITH_TOOLS)
    with open_chat(str(tmp_path)) as encoder:
        assert text_of(encoder, {"messages": TOOL_CHAT, "tools": [TOOL]}).startswith("For tools.")


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
WRONG = {
    "syntax": ("\n{% for %}", "line 2 of the chat template"),
    "a name": ("chatml.jinja", "does not write the content"),
    "sandbox": ("{{ messages.__class__.__mro__ }}", "SecurityError"),
    "mutation": ("{{ messages.append(1) }}", "SecurityError"),
    "chance": ("{{ [1, 2] | random }}", "No filter named 'random'"),
    "loop": (LOOP, "did not finish in 0.3 s"),
    "power": ("{{ 9 ** (9 ** 9) }}", "did not finish in 0.3 s"),
    "memory": ("{{ messages[0].content * 5 * 10 ** 8 }}", "MemoryError"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
    "loop on a record": (
        f"{{% if messages[0].content == 'one' %}}{LOOP}{{% endif %}}{CHATML}",
        "the record: .*did not finish",
    ),
    "flood": ("{{ 'x' * 10 ** 6 }}" + CHATML, "the record: .*too many"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_or_runaway_template_is_an_error(tmp_path, monkeypatch, kind):
    template, message = WRONG[kind]
    if "finish" in message:
        monkeypatch.setattr(renderer, "TEMPLATE_SECONDS", 0.3)
    with pytest.raises(InputError, match=message), chat_encoder(tmp_path, template) as encoder:
        encode(encoder, CHAT)
