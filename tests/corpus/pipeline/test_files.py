"""What a stage reads and writes, and what it leaves alone."""

import datetime
import gzip
import json
from compression import zstd
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_corpus.stages import splitting
from tests.corpus.jobs import json_lines, put
from tests.corpus.pipeline.runs import corpus, kept, removed, results, sentences, write_records

TEXTS = [sentences(seed, is_chinese=seed % 2) for seed in range(90)]
LINES = json_lines(TEXTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.rstrip()),
        ("a [1] ü.JSONL", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n \r\n")),
        ("a.jsonl", LINES.replace(b"\n", b"\r")),
        ("a.jsonl.gz", gzip.compress(LINES[:999]) + gzip.compress(LINES[999:])),
        ("a.jsonl.zst", zstd.compress(LINES)),
        ("a.json", json.dumps(list(map(json.loads, LINES.splitlines())), indent=1).encode()),
    ],
    ids=["plain", "windows", "mac", "gzip", "zstd", "array"],
)
def test_each_way_to_save_json_gives_the_same(tmp_path, small_pieces, name, content):
    corpus("dedup", put(tmp_path / name, content), "-o", tmp_path / "out")
    assert kept(tmp_path / "out") == [{"id": n, "text": text} for n, text in enumerate(TEXTS)]


def test_ranges_of_a_file_in_s3_give_what_a_local_file_gives(tmp_path, small_pieces, s3):
    source = put(tmp_path / "in.jsonl", LINES + LINES)
    storage.upload(source, f"{s3}/in/a.jsonl")
    corpus("dedup", f"{s3}/in", "-o", f"{s3}/out", "--no-near")
    corpus("dedup", f"{s3}/in", "-o", f"{s3}/out", "--overwrite")
    corpus("dedup", source, "-o", tmp_path / "out")
    assert results(f"{s3}/out") == results(tmp_path / "out") != {}
    assert ".work" not in storage.names(f"{s3}/out")


def test_parquet_keeps_its_columns_and_their_types(tmp_path, small_pieces):
    texts = [*TEXTS, TEXTS[0], f"{TEXTS[2]} {sentences(-1)}"]
    others = {
        "at": datetime.date(2020, 1, 2),
        "raw": b"\xff",
        "cost": Decimal("1.5"),
        "m": {"a": 1},
    }
    table = pa.Table.from_pylist([{"body": text, **others} for text in texts])
    table = table.append_column("site", pa.array(["a"] * len(texts)).dictionary_encode())
    pq.write_table(table, source := tmp_path / "in.parquet", row_group_size=10)
    corpus("dedup", source, "-o", tmp_path / "out", "--text-field=body")
    written = pq.read_table(tmp_path / "out")
    assert written.schema == table.schema
    expected = [{"body": text, **others, "site": "a"} for text in (*TEXTS, sentences(-1))]
    assert written.to_pylist() == expected
    assert [row["line"] for row in removed(tmp_path / "out")] == ["91", "92"]

    corpus("dedup", source, "-o", tmp_path / "json", "--text-field=body", "--format=jsonl")
    spelt = {"at": "2020-01-02", "raw": "/w==", "cost": "1.5"}
    assert kept(tmp_path / "json") == [record | spelt for record in expected]


def test_json_of_uneven_fields_becomes_parquet(tmp_path):
    given = [{"text": "a", "id": 1, "e": {}}, {"text": "b", "id": "x", "tags": [1]}]
    source = write_records(tmp_path / "in.jsonl", given)
    corpus("dedup", source, "-o", tmp_path / "out", "--format=parquet")
    assert pq.read_table(tmp_path / "out").to_pylist() == [
        {"text": "a", "id": "1", "e": "{}", "tags": None},
        {"text": "b", "id": '"x"', "e": None, "tags": [1]},
    ]


def test_a_text_file_is_a_document_under_any_text_field(tmp_path):
    first, _ = put(tmp_path / "in/a.txt", "one\r\ntwo"), put(tmp_path / "in/b.md", "one\ntwo")
    corpus("dedup", tmp_path / "in", "-o", tmp_path / "out", "--text-field=body")
    assert kept(tmp_path / "out") == [{"id": str(first), "body": "one\ntwo"}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "line 92, column 13: not valid JSON"),
        (b'{"body": "a"}', "line 92: no field 'text' .*; set --text-field"),
        (b'{"text": null}', "line 92: 'text' is null"),
        (b'{"text": "\xff"}', "line 92: character 1 of 'text' is not UTF-8"),
    ],
)
def test_a_bad_record_is_named_and_can_be_skipped(tmp_path, small_pieces, line, message):
    source = put(tmp_path / "in.jsonl", LINES + b"\n" + line)
    with pytest.raises(InputError, match=f"in.jsonl, {message}"):
        corpus("dedup", source, "-o", tmp_path / "out")
    corpus("dedup", source, "-o", tmp_path / "out", "--skip-bad-records")
    assert len(kept(tmp_path / "out")) == len(TEXTS)
    assert [(r["line"], r["reason"]) for r in removed(tmp_path / "out")] == [("92", "bad_record")]


def test_a_cut_archive_and_an_endless_line_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"a\.jsonl\.gz is cut short"):
        corpus(
            "dedup", put(tmp_path / "a.jsonl.gz", gzip.compress(LINES)[:-99]), "-o", tmp_path / "o"
        )
    monkeypatch.setattr(splitting, "MAX_RECORD_BYTES", 2**20)
    with pytest.raises(InputError, match=r"b\.jsonl: the line at byte .* is longer than 1 MiB"):
        corpus("dedup", put(tmp_path / "b.jsonl", b"{" * 2**21), "-o", tmp_path / "o")


def test_an_empty_file_gives_an_empty_output(tmp_path):
    corpus("dedup", put(tmp_path / "in.jsonl", "\n"), "-o", tmp_path / "out")
    assert results(tmp_path / "out") == {}


def test_an_output_that_holds_other_files_or_the_input_loses_nothing(tmp_path):
    source = put(tmp_path / "in/part-000000.jsonl.gz", gzip.compress(LINES))
    put(tmp_path / "other/part-000000.jsonl.gz", "mine")
    corpus("dedup", source, "-o", tmp_path / "done")
    before = results(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "done")
    for command, given, output, message in [
        ("dedup", source, "other", "already holds part-000000"),
        ("dedup", source, "other/part-000000.jsonl.gz", "is a file"),
        ("dedup", source.parent, "in", "holds the input"),
        ("dedup", tmp_path / "done", "done", "holds the input"),
        ("dedup", tmp_path / "link/part-000000.jsonl.gz", "done", "holds the input"),
        ("filter", source, "done", "belongs to `corpus dedup`"),
    ]:
        with pytest.raises(InputError, match=message):
            corpus(command, given, "-o", tmp_path / output, "--overwrite")
    (tmp_path / "link").unlink()
    assert results(tmp_path) == before


def test_an_output_inside_the_input_is_not_read_again(tmp_path):
    put(tmp_path / "in.jsonl", LINES)
    for _ in range(2):
        corpus("dedup", tmp_path, "-o", tmp_path / "out")
        assert (len(kept(tmp_path / "out")), removed(tmp_path / "out")) == (len(TEXTS), [])


def test_other_inputs_or_settings_replace_a_result_only_when_asked(tmp_path, small_pieces):
    source, output = put(tmp_path / "in.jsonl", LINES + LINES), tmp_path / "out"
    corpus("dedup", source, "-o", output)
    notes, before = put(output / "notes.txt", "mine"), results(output)
    with pytest.raises(InputError, match=r"threshold 0\.8, not 0\.9"):
        corpus("dedup", source, "-o", output, "--threshold=0.9")
    (output / "part-000001.jsonl.gz").unlink()
    corpus("dedup", source, "-o", output)
    put(source, json_lines(["new"]))
    with pytest.raises(InputError, match="files that have changed"):
        corpus("dedup", source, "-o", output)
    assert results(output) == before

    corpus("dedup", source, "-o", output, "--overwrite")
    assert (kept(output), removed(output)) == ([{"id": 0, "text": "new"}], [])
    assert notes.read_text() == "mine"
