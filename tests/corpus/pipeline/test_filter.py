import base64
import json
import random
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_corpus.filtering.models import language_model_path
from outlast_corpus.filtering.rules import Measures
from outlast_corpus.text.words import Words
from tests.corpus.jobs import json_lines, put
from tests.corpus.pipeline.runs import SOURCES, corpus, kept, real_documents, removed, sentences

ENGLISH = (
    "The river rose in the night, and by morning the lower fields were under water. Nobody in the "
    "village had seen it so high, though the oldest of them could remember a wetter spring."
)
CHINESE = (
    "河水在夜里涨了起来，到了早上，低处的田地都被淹没了。"
    "村里没有人见过这么高的水位，只有最年长的老人还记得一个雨水更多的春天。"
)
FRENCH = (
    "La rivière est montée pendant la nuit, et le matin les champs étaient sous l'eau. Personne "
    "dans le village ne l'avait jamais vue si haute, même parmi les plus anciens."
)
JAPANESE = "夜のうちに川の水が増え、朝には低い畑が水の下になっていた。"


def junk():
    chance = random.Random(0)
    wares = [
        "cheap",
        "best",
        "casino",
        "bonus",
        "online",
        "free",
        "pills",
        "buy",
        "shoes",
        "watches",
        "loans",
        "deals",
    ]
    return [
        ("too_short", "Click here to continue."),
        ("too_short", "点击这里继续"),
        ("garbled", (CHINESE * 2).encode().decode("latin-1")),
        ("garbled", ENGLISH.replace("e", "\ufffd")),
        ("few_letters", " ".join(str(chance.random()) for _ in range(80))),
        ("random_characters", base64.encodebytes(chance.randbytes(3000)).decode()),
        ("markup", "".join(f'<li><a href="/{ware}">{ware}</a></li>' for ware in wares)),
        ("repeated_lines", f"{ENGLISH}\n" + "Accept all the cookies on this site\n" * 20),
        ("repeated_phrases", "Buy the best watches in the world today! " * 30),
        ("repeated_phrases", "最好的手表就在这里，欢迎选购！" * 30),
        ("repeated_word", " ".join(f"{word} spam" for word in ENGLISH.split())),
        ("short_lines", "\n".join(f"{ware} {other}" for ware in wares for other in ("in", "to"))),
        ("ellipses", ENGLISH.replace(" the ", "...\n").replace(" in ", "…\n")),
        ("hashtags", ENGLISH + " #" + " #".join(wares)),
        ("language", FRENCH),
        ("language", JAPANESE),
        ("language", sentences(0)),
        ("no_function_words", " ".join(chance.choices(wares, k=200))),
        ("no_function_words", sentences(1, is_chinese=True)),
    ]


def reasons(tmp_path, texts, *options):
    source = put(tmp_path / "in.jsonl", json_lines(texts))
    corpus("filter", source, "-o", tmp_path / "out", "--overwrite", *options)
    found = {int(row["id"]): row["reason"] for row in removed(tmp_path / "out")}
    assert [each["id"] for each in kept(tmp_path / "out")] == sorted(
        range(len(texts)) - found.keys()
    )
    return [found.get(number) for number in range(len(texts))]


def test_junk_goes_for_its_reason(tmp_path):
    expected, texts = zip(*junk(), (None, ENGLISH), (None, CHINESE), strict=True)
    assert reasons(tmp_path, texts) == list(expected)


@pytest.mark.parametrize("source", SOURCES)
def test_clean_text_stays(shared, tmp_path, source):
    corpus("filter", shared / f"data/pretrain/train/{source}.jsonl.gz", "-o", tmp_path)
    assert len(kept(tmp_path)) >= 0.95 * len(real_documents(shared, source))


@pytest.mark.parametrize("kind", ["auto", "code"])
def test_code_stays(tmp_path, kind):
    programs = [
        path.read_text() for path in Path(sysconfig.get_path("stdlib")).glob("asyncio/*.py")
    ]
    assert reasons(tmp_path, programs, "--kind", kind).count(None) >= 0.95 * len(programs) > 20


def test_languages_and_rules_can_be_chosen(tmp_path):
    texts = [ENGLISH, CHINESE, FRENCH, "Too short."]
    assert reasons(tmp_path, texts, "--languages=fr,zh") == ["language", None, None, "too_short"]
    assert reasons(tmp_path, texts, "--languages=any", "--skip-rules=too_short") == [None] * 4


def test_a_model_s_score_decides(tmp_path):
    model = "--languages=any", "--model", language_model_path(), "--label=fr"
    assert reasons(tmp_path, [ENGLISH, FRENCH], *model) == ["model", None]
    assert reasons(tmp_path, [ENGLISH, FRENCH], *model, "--min-score=0") == [None, None]


def test_documents_that_overlap_an_evaluation_go(shared, tmp_path):
    def record(name):
        return json.loads((shared / "data/eval" / name).read_text().splitlines()[0])

    question, premise = (
        record("gsm8k_test.jsonl")["question"],
        record("xcopa_zh_test.jsonl")["premise"],
    )
    texts = [
        f"{ENGLISH}\n{question.upper()}",
        f"{CHINESE}{premise}",
        f"{ENGLISH} {' '.join(question.split()[:9])}",
        CHINESE,
    ]
    found = reasons(tmp_path, texts, "--evaluations", shared / "data/eval")
    assert found == ["evaluation", "evaluation", None, None]
    assert removed(tmp_path / "out")[0]["detail"].endswith("gsm8k_test.jsonl, line 1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--languages=english"], "--languages: expected one of af, .*, not 'english'"),
        (["--skip-rules=long"], "--skip-rules: expected one of too_short"),
        (["--model", __file__], "--label: is required"),
        (["--model", __file__, "--label=a"], "--model: .* is not a fastText classifier"),
        (["--model", language_model_path(), "--label=good"], "--label: expected one of"),
        (["--min-score=2"], "--min-score: should be less than or equal to 1"),
        (["--evaluations=/absent"], "--evaluations: /absent does not exist"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        reasons(tmp_path, [ENGLISH], *options)
    assert not (tmp_path / "out").exists()


@settings(max_examples=40)
@given(st.lists(st.text() | st.text("aB1 .…\r\n#中Ã©{"), min_size=1, max_size=5))
def test_a_verdict_does_not_depend_on_the_neighbours(texts):
    def failures(some):
        measures = Measures(Words(some), "auto")
        rules = measures.before_language(3) | measures.after_language(True)
        return list(zip(*(flags.tolist() for flags in rules.values()), strict=True))

    assert failures(texts) == [failures([text])[0] for text in texts]
