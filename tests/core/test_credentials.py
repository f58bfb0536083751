"""S3 as it is outside MinIO's defaults: keys that are wrong or expire, and older stores."""

import traceback

import pytest

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_runtime.preparation import prepare_output, unusable
from tests.chaos.s3_gates import NO_KEYS, SECRET, ExpiringKeys, knows_only_md5
from tests.chaos.s3_proxy import S3Proxy
from tests.corpus.jobs import put, spec
from tests.waiting import wait_until


@pytest.fixture
def keys(tmp_path):
    with ExpiringKeys(tmp_path, seconds=3) as keys:
        yield keys


@pytest.fixture
def guarded(s3, s3_server, keys, aws_settings):
    """A bucket with one file, which only `keys` open."""
    storage.write(f"{s3}/file", b"content")
    with S3Proxy(s3_server, keys) as proxy:
        aws_settings(proxy.environment)
        yield s3


@pytest.mark.parametrize("source", ["from_a_process", "from_an_endpoint"])
def test_one_upload_outlasts_its_keys(guarded, keys, aws_settings, monkeypatch, source):
    aws_settings(getattr(keys, source)())
    monkeypatch.setattr(storage, "_PART_BYTES", 5 * 2**20)
    part = bytes(5 * 2**20)
    with storage.writing(f"{guarded}/large") as file:
        file.write(part)
        keys.wait_out(wait_until)
        file.write(part)
    assert storage.read(f"{guarded}/large") == 2 * part
    assert keys.renewers()


def test_the_store_refuses_a_key_once_it_has_expired(guarded, keys, aws_settings):
    # A new client needs some of that time.
    keys.script.write_text(keys.script.read_text().replace("+ 3", "+ 5"))
    aws_settings(keys.issue())
    assert storage.names(guarded) == ["file"]
    keys.wait_out(wait_until)
    with pytest.raises(storage.StoreUnavailableError, match="credentials have expired") as caught:
        storage.names(guarded)
    assert caught.value.refused


def test_a_source_of_keys_that_fails_for_a_while_is_an_outage(guarded, keys, aws_settings, caplog):
    aws_settings(keys.from_a_process())
    assert storage.read(f"{guarded}/file") == b"content"
    working = keys.script.read_text()
    keys.script.write_text(f"#!/bin/sh\necho {SECRET} >&2; exit 1")
    with pytest.raises(storage.StoreUnavailableError, match="source of the credentials") as caught:
        storage.read(f"{guarded}/file")
    assert not caught.value.refused
    assert "Refreshing" in caplog.text
    assert SECRET not in caplog.text
    keys.script.write_text(working)
    assert storage.read(f"{guarded}/file") == b"content"


def process(script):
    def variables(keys):
        keys.script.write_text(f"#!/bin/sh\n{script}")
        return keys.from_a_process()

    return variables


def without_program(keys):
    keys.script.unlink()
    return keys.from_a_process()


def stale(keys):
    keys.script.write_text(keys.script.read_text().replace("+ 3", "- 60"))
    return keys


BAD_CREDENTIALS = {
    "none": (lambda _: NO_KEYS, "no credentials were found"),
    "half": (lambda _: NO_KEYS | {"AWS_ACCESS_KEY_ID": "id"}, "credentials lack"),
    "no profile": (lambda _: NO_KEYS | {"AWS_PROFILE": "absent"}, "credentials' profile"),
    "unknown": (lambda k: k.issue() | {"AWS_ACCESS_KEY_ID": "id"}, "refused the credentials"),
    "expired": (lambda k: stale(k).issue(), "credentials have expired"),
    "issued expired": (lambda k: stale(k).from_a_process(), "credentials .*have expired"),
    "process fails": (process(f"echo {SECRET} >&2; exit 1"), "source of the credentials"),
    "process babbles": (process(f"echo {SECRET}"), "source of the credentials"),
    "no program": (without_program, "credentials .*issue-keys: No such file"),
}


@pytest.mark.parametrize("case", BAD_CREDENTIALS)
def test_bad_credentials_are_named_and_never_shown(guarded, keys, aws_settings, tmp_path, case):
    variables, words = BAD_CREDENTIALS[case]
    aws_settings(variables(keys))
    for action in storage.names, storage.read, storage.remove, lambda uri: storage.create(uri, b""):
        with pytest.raises(storage.StoreUnavailableError, match=words) as caught:
            action(f"{guarded}/file")
        assert SECRET not in "".join(traceback.format_exception(caught.value))
    job = spec(f"{guarded}/out", put(tmp_path / "a.txt", "enough text"))
    with pytest.raises((InputError, storage.StoreUnavailableError)) as caught:
        prepare_output(job, print)
    error = caught.value if caught.type is InputError else unusable(job, caught.value)
    assert str(error).startswith(f"spec.output: cannot use {guarded}/out")
    assert "credentials" in str(error)


def test_minio_names_a_wrong_secret_key_as_credentials(s3, aws_settings):
    aws_settings({"AWS_SECRET_ACCESS_KEY": SECRET})
    with pytest.raises(storage.StoreUnavailableError, match="refused the credentials") as caught:
        storage.names(s3)
    assert caught.value.refused


@pytest.mark.parametrize("name", ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"])
def test_a_line_end_in_a_secret_is_named(s3, aws_settings, name):
    aws_settings({name: f"{SECRET}\n"})
    with pytest.raises(storage.StoreUnavailableError, match=f"line end, in {name}") as caught:
        storage.names(s3)
    assert caught.value.refused


@pytest.fixture
def old_store(s3, s3_server, aws_settings, tmp_path):
    """Over TLS, without which botocore sends no trailer."""
    with S3Proxy(s3_server, knows_only_md5, tls_folder=tmp_path) as proxy:
        aws_settings(proxy.environment)
        yield proxy


def test_every_operation_works_on_a_store_without_new_checksums(s3, old_store, monkeypatch):
    monkeypatch.setattr(storage, "_PART_BYTES", 5 * 2**20)
    large = bytes(range(251)) * 50_000
    with storage.writing(f"{s3}/run/large") as file:
        file.write(large[: 6 * 2**20])
        file.write(large[6 * 2**20 :])
    storage.copy_within(f"{s3}/run/large", f"{s3}/run/copy")
    assert storage.read(f"{s3}/run/copy") == large
    assert storage.create(f"{s3}/run/entry", b"first")
    assert not storage.create(f"{s3}/run/entry", b"second")
    storage.remove(f"{s3}/run")
    assert storage.names(s3) == []
    assert not old_store.refusals
    digests = {h["X-Amz-Content-SHA256"] for verb, _, h in old_store.passed if verb == "PUT"}
    assert {len(digest) for digest in digests} == {64}


def test_that_store_does_refuse_what_botocore_sends_by_default(s3, old_store, aws_settings):
    aws_settings({"AWS_REQUEST_CHECKSUM_CALCULATION": "when_supported"})
    with pytest.raises(storage.StoreUnavailableError, match="TrailerNotSupported"):
        storage.write(f"{s3}/file", b"content")
    aws_settings({"AWS_REQUEST_CHECKSUM_CALCULATION": "when_required"})
    files, bucket = storage.locate(s3)
    with pytest.raises(OSError, match="MissingContentMD5"):
        files.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": [{"Key": "file"}]})


@pytest.mark.parametrize(
    "uri", ["sftp://ann:hunter2@127.0.0.1/a", "https://127.0.0.1/a?sig=hunter2"]
)
def test_a_secret_in_a_uri_is_refused_before_the_output_records_it(tmp_path, uri):
    with pytest.raises(
        InputError, match=r"spec.data.sources\[0\].uri: .* holds a secret"
    ) as caught:
        prepare_output(spec(str(tmp_path / "out"), uri), print)
    assert "hunter2" not in str(caught.value)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
