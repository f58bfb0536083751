import bz2
import errno
import gzip
import http.server
import io
import json
import lzma
import threading
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import documents, files
from outlast_core.data.changes import check_unchanged
from tests.corpus.jobs import DOCUMENTS, byte_tokens, json_lines, prepare, put, stored_tokens

PACKERS = {
    "": lambda content: content,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
ARCHIVES = [".gz", ".bz2", ".xz", ".zst"]


def parquet(values, key="text", kind=None):
    file = io.BytesIO()
    table = pa.table({"id": range(len(values)), key: pa.array(values, kind)})
    pq.write_table(table, file, row_group_size=3)
    return file.getvalue()


FORMATS = {
    "text": {f"{number}.txt": text.encode() for number, text in enumerate(DOCUMENTS)},
    "lines": {"a.jsonl": json_lines(DOCUMENTS)},
    "lines named json": {"a.json": json_lines(DOCUMENTS)},
    "array": {"a.json": json.dumps([{"text": text} for text in DOCUMENTS], indent=2).encode()},
    "parquet": {"a.parquet": parquet(DOCUMENTS)},
    "mixed": {"a.parquet": parquet(DOCUMENTS[:1]), "b.ndjson": json_lines(DOCUMENTS[1:])},
}


def tokens_of(folder, contents, **source):
    for name, content in contents.items():
        put(folder / "data" / name, content)
    data = prepare(folder / "out", {"uri": folder / "data", **source})
    return stored_tokens(data, folder / "out")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_tokens(tmp_path, monkeypatch, kind, suffix, streamed):
    if streamed:
        monkeypatch.setattr(files, "BLOCK_BYTES", 16)
    contents = {name + suffix: PACKERS[suffix](body) for name, body in FORMATS[kind].items()}
    assert tokens_of(tmp_path, contents) == byte_tokens(DOCUMENTS)


BOM = "\ufeff".encode()
LINES = json_lines(DOCUMENTS)
AS_SAVED = {
    "windows lines": {"a.JSONL": BOM + LINES.replace(b"\n", b"\r\n")},
    "windows text": {name: BOM + t.replace(b"\n", b"\r\n") for name, t in FORMATS["text"].items()},
    "blank lines": {"a.jsonl": b"\n" + LINES.replace(b"\n", b"\n \n").rstrip()},
    "joined": {"a.jsonl": BOM + json_lines(DOCUMENTS[:2]) + BOM + json_lines(DOCUMENTS[2:])},
    "empty documents": {"0.txt": b"", "0.jsonl": b"", "a.jsonl": json_lines(["", *DOCUMENTS, ""])},
    "pandas": {"a.parquet.gzip": parquet(DOCUMENTS)},
    "binary column": {"a.parquet": parquet([text.encode() for text in DOCUMENTS])},
    "large strings": {"a.parquet": parquet(DOCUMENTS, kind=pa.large_string())},
    "categories": {"a.parquet": parquet(DOCUMENTS, kind=pa.dictionary(pa.int8(), pa.string()))},
    **{
        f"joined {suffix}": {f"a.jsonl{suffix}": pack(LINES[:50]) + pack(LINES[50:])}
        for suffix, pack in PACKERS.items()
    },
}


@pytest.mark.parametrize("kind", AS_SAVED)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, kind):
    assert tokens_of(tmp_path, AS_SAVED[kind]) == byte_tokens(DOCUMENTS)


def test_text_field_names_the_key_or_column(tmp_path):
    contents = {"a.jsonl": json_lines(DOCUMENTS, "body"), "b.parquet": parquet(DOCUMENTS, "body")}
    assert tokens_of(tmp_path, contents, textField="body") == 2 * byte_tokens(DOCUMENTS)


def test_files_on_a_web_server_or_in_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(put(tmp_path / "a.jsonl", LINES), "d/a.jsonl")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        web = f"http://127.0.0.1:{server.server_port}"
        uris = f"{web}/a.jsonl?download=1", f"{web}/*.jsonl", f"zip://d/a.jsonl::{tmp_path}/a.zip"
        data = prepare(tmp_path / "out", *uris)
        check_unchanged(data, str(tmp_path / "out"))
        server.shutdown()
    for source in range(3):
        assert stored_tokens(data, tmp_path / "out", source) == byte_tokens(DOCUMENTS)
    with pytest.raises(InputError, match="must name one file"):
        prepare(tmp_path / "out", f"zip://d::{tmp_path}/a.zip")


BAD = {
    "cut line": ("a.jsonl", LINES + b'\n{"text": "cut', r", line 6, column 10: not valid JSON"),
    "no object": ("a.jsonl", LINES + b'"text"\n', ", line 5: expected an object"),
    "no field": (
        "a.jsonl",
        json_lines(["x"], "body"),
        r", line 1: .*'id', 'body'\); set textField",
    ),
    "null": ("a.jsonl", json_lines(["x", None]), ", line 2: 'text' is null"),
    "number": ("a.jsonl", json_lines(["x", 7]), ", line 2: 'text' is 7, not a string"),
    "surrogate": ("a.jsonl", rb'{"text": "a\ud83d"}', ", line 1: character 2 .* surrogate"),
    "nested": ("a.jsonl", b'{"text":' + b"[" * 10**5, ", line 1: cannot be read as JSON"),
    "latin-1 lines": ("a.jsonl", LINES + b'{"text": "caf\xe9"}', ", line 5: .* not UTF-8"),
    "latin-1 text": ("a.txt", b"one\ncaf\xe9", ", line 2: .*not UTF-8"),
    "utf-16 lines": ("a.jsonl", '{"text": "x"}'.encode("utf-16"), ", line 1: .*not UTF-8"),
    "utf-16 text": ("a.txt", "some text".encode("utf-16-le"), ", line 1: .*not UTF-8"),
    "hidden gzip": ("a.jsonl", gzip.compress(LINES), ", line 1: .*if it is compressed"),
    "bad array": ("a.json", b'\n[\n{"text": "x"},\n{text}]', ", line 4, column 2: not valid"),
    "bad item": ("a.json", b'[{"text": "x"}, {}]', r", item 2: no field 'text' \(found: none"),
    "no column": ("a.parquet", parquet(["x"], "body"), r": no field 'text' \(found: 'id', 'body'"),
    "null row": ("a.parquet", parquet(["x", None]), ", row 2: 'text' is null"),
    "cut parquet": ("a.parquet", parquet(DOCUMENTS)[:-20], " is cut short"),
    "empty parquet": ("a.parquet", b"", " is cut short"),
    **{f"cut {s}": (f"a.jsonl{s}", PACKERS[s](LINES)[:-5], " is cut short") for s in ARCHIVES},
    **{f"cut text {s}": (f"a.txt{s}", PACKERS[s](LINES)[:-5], " is cut short") for s in ARCHIVES},
    **{f"not {s}": (f"a.jsonl{s}", LINES, " is .*not what its extension") for s in ARCHIVES},
    **{f"empty {s}": (f"a.jsonl{s}", b"", " is cut short") for s in ARCHIVES},
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_named_with_its_line(tmp_path, kind):
    name, content, message = BAD[kind]
    expected = rf"^spec\.data\.sources\[0\]\.uri: {tmp_path}/data/{name}{message}"
    with pytest.raises(InputError, match=expected):
        tokens_of(tmp_path, {"0.txt": b"a good file comes first", name: content})
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file()]


@pytest.mark.parametrize(("kind", "line"), [("lines", 1), ("array", 2)])
def test_json_past_the_limit_is_refused(tmp_path, monkeypatch, kind, line):
    monkeypatch.setattr(documents, "MAX_JSON_CHARACTERS", 40)
    with pytest.raises(
        InputError, match=f"line {line}: one JSON value has more than 40 characters"
    ):
        tokens_of(tmp_path, FORMATS[kind])


def test_files_too_large_for_one_request_are_streamed_from_s3(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 64)
    contents = {f"a.jsonl{suffix}": pack(LINES) for suffix, pack in PACKERS.items()}
    for name, content in {**contents, "b.parquet": parquet(DOCUMENTS)}.items():
        storage.write(f"{s3}/{name}", content)
    assert stored_tokens(prepare(tmp_path, s3), tmp_path) == 6 * byte_tokens(DOCUMENTS)


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("kind", ["lines", "parquet"])
def test_a_lost_connection_is_not_taken_for_a_damaged_file(kind, suffix):
    class Dropping(io.BytesIO):
        def read(self, size=-1):
            if 0 <= size <= 4:
                return super().read(size)
            raise OSError(errno.EBUSY, "Please reduce your request rate")

        read1 = read

    ((name, content),) = FORMATS[kind].items()
    with pytest.raises(OSError, match="reduce your request rate"):
        list(documents.read_documents(name + suffix, Dropping(PACKERS[suffix](content)), "text"))
