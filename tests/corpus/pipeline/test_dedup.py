import random
import re
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_corpus.dedup import passages, shuffle
from outlast_corpus.text.words import Words
from tests.corpus.jobs import json_lines, put
from tests.corpus.pipeline.runs import (
    SOURCES,
    corpus,
    kept,
    real_documents,
    removed,
    sentences,
    with_copies,
    write_records,
)

WORD = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")


def shingles(text):
    words = WORD.findall(text.lower())
    return set(zip(*(words[n:] for n in range(5)), strict=False))


def jaccard(*texts):
    a, b = map(shingles, texts)
    return len(a & b) / len(a | b)


def edited(text, chance):
    """With one word in 105 changed, which leaves a similarity just over 0.9."""
    words = list(WORD.finditer(text))
    for word in sorted(chance.sample(words, len(words) // 105), key=lambda word: -word.start()):
        text = text[: word.start()] + "改" + text[word.end() :]
    return text


def dedup(tmp_path, texts, *options):
    source = put(tmp_path / "in.jsonl", json_lines(texts))
    corpus("dedup", source, "-o", tmp_path / "out", "--overwrite", *options)
    return {record["id"]: record["text"] for record in kept(tmp_path / "out")}


def test_planted_copies_go_and_distinct_documents_stay(shared, tmp_path):
    chance, planted, originals = random.Random(0), [], {}
    for source in SOURCES:
        documents = real_documents(shared, source)
        originals |= {each["id"]: each["text"] for each in documents}
        planted += [{**each, "id": "exact"} for each in chance.sample(documents, 20)]
        for each in chance.sample(documents, 60 if source.startswith("en") else 100):
            if jaccard(near := edited(each["text"], chance), each["text"]) >= 0.9:
                planted.append({"id": f"near {source[:2]}", "text": near})
    copies = write_records(tmp_path / "copies.jsonl", planted)
    corpus("dedup", shared / "data/pretrain/train", copies, "-o", tmp_path / "out")

    gone = [row["id"] for row in removed(tmp_path / "out") if row["reason"].endswith("_copy")]
    assert gone.count("exact") == 120
    for language in "near en", "near zh", "near ma":
        count = sum(each["id"] == language for each in planted)
        assert count > 80
        assert gone.count(language) >= 0.99 * count
    left = kept(tmp_path / "out")
    lost = originals.keys() - {each["id"] for each in left}
    # The logic text has a few copies of its own.
    logic = [each for each in left if "\\" in each["text"]]
    held = set().union(*(shingles(each["text"]) for each in logic))
    lost = [shingles(originals[name]) for name in lost]
    assert len(lost) <= 3
    assert not [each for each in lost if len(each & held) < 0.85 * len(each)]


def test_the_first_copy_stays_as_it_was_and_the_others_are_listed(tmp_path):
    text = sentences(0)
    line = f'{{"n": 1.10,  "text": "{text}", "big": {2**70}, "meta": {{"a": [null]}}}}\n'
    first = put(tmp_path / "z.jsonl", line)
    second = put(tmp_path / "a.jsonl", b"\n" + json_lines([text, text.upper(), sentences(1)]))
    corpus("dedup", first, second, "-o", tmp_path / "out")
    assert [each["text"] for each in kept(tmp_path / "out")] == [text, sentences(1)]
    assert kept(tmp_path / "out")[0] == {
        "n": 1.1,
        "text": text,
        "big": 2**70,
        "meta": {"a": [None]},
    }
    assert [list(row.values()) for row in removed(tmp_path / "out")] == [
        [str(second), "2", "0", "exact_copy", f"of {first}:1"],
        [str(second), "3", "1", "near_copy", f"of {first}:1"],
    ]


def test_short_texts_go_only_as_exact_copies(tmp_path):
    assert list(dedup(tmp_path, ["1+1", "1-1", "!!!", "???", "", "1+1", ""])) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("is_chinese", "space"), [(False, " "), (True, ""), (False, "\n\n")])
def test_a_repeated_passage_is_cut_inside_and_across_documents(tmp_path, is_chinese, space):
    a, b, c, d, e, passage = (sentences(seed, 7, is_chinese) for seed in range(6))
    short = sentences(9, 3, is_chinese)
    texts = [[a, passage, short], [b, passage, c, short], [d, e, d], [passage]]
    expected = [[a, passage, short], [b, c, short], [d, e]]
    texts = list(map(space.join, texts))
    assert list(dedup(tmp_path, texts).values()) == list(map(space.join, expected))
    reasons = [row["reason"] for row in removed(tmp_path / "out")]
    assert reasons == ["shortened", "shortened", "repeated_passages"]
    for option in "--no-passages", "--kind=code":
        assert list(dedup(tmp_path, texts, option).values()) == texts


def test_a_passage_first_seen_in_a_removed_copy_is_not_lost(tmp_path):
    body, passage, other = sentences(0, 150), sentences(1, 5), sentences(2)
    texts = [body, f"{body} {passage}", f"{other} {passage}"]
    assert dedup(tmp_path, texts) == {0: texts[0], 2: texts[2]}


def test_many_pieces_and_groups_give_what_one_gives(tmp_path, request):
    texts = with_copies(200) + [sentences(-1, 5)] * 800
    whole = dedup(tmp_path, texts)
    request.getfixturevalue("small_pieces")
    assert dedup(tmp_path, texts) == whole
    assert len(list((tmp_path / "out").glob("part-*"))) > 5
    assert 80 < len(whole) < 150


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from([0, 1, 2**20, 2**58, 2**63, 2**64 - 1]), max_size=12)))
def test_a_shuffle_shows_each_row_the_first_of_its_key_in_bounded_groups(runs_of_keys):
    dtype, firsts, runs, count = np.dtype([("key", "<u8"), ("n", "<u8")]), {}, [], 0
    for keys in runs_of_keys:
        rows = np.array([(key, count + n) for n, key in enumerate(keys)], dtype)
        firsts, count = dict(rows.tolist()[::-1]) | firsts, count + len(keys)
        runs.append(shuffle.write_run(f"memory://shuffle/run-{len(runs)}", rows))
    stage = SimpleNamespace(work="memory://shuffle", step=lambda _, tasks, __: [t() for t in tasks])
    seen = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "LEAST_GROUP_ROWS", 8)
        groups = shuffle.gather(stage, "rows", runs, dtype)
    for group in groups:
        rows, heads = shuffle.by_key(shuffle.read_group(group, dtype))
        assert len(rows) <= 9
        assert rows["n"][heads].tolist() == [firsts[key] for key in rows["key"].tolist()]
        seen |= set(rows["n"].tolist())
    assert seen == set(range(count))


@given(st.lists(st.text("ab 1,\n中文"), min_size=1, max_size=5))
def test_words_are_those_of_a_plain_search_and_equal_words_hash_alike(texts):
    words, expected = Words(texts), [WORD.findall(text) for text in texts]
    assert words.counts.tolist() == list(map(len, expected))
    pairs = set(zip((w for each in expected for w in each), words.hashes.tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)) == len({value for _, value in pairs})


@given(st.lists(st.lists(st.sampled_from(["a. ", "b c\n", "中。”", "d e f! ", "}\n"])), min_size=1))
def test_cutting_passages_loses_no_word_altogether(documents):
    texts = list(map("".join, documents))
    rows = passages.keys(Words(texts), np.arange(len(texts), dtype=np.uint64), 3)
    cuts = defaultdict(list)
    for _, place, _, start, stop in passages.find(rows)[0].tolist() if len(rows) else ():
        cuts[place].append((start, stop))
    rests = [passages.without(text, sorted(cuts[n])) for n, text in enumerate(texts)]
    assert set(WORD.findall(" ".join(rests))) == set(WORD.findall(" ".join(texts)))
