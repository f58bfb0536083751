import pytest

from outlast_api.redaction import Redactor, without_secrets
from outlast_api.report import Notice, Report, Trouble

redact = Redactor(
    {
        "AWS_SECRET_ACCESS_KEY": "abc/def+ghi",
        "WANDB_API_KEY": "abc/def+ghi-and-more\n",
        "PGPASSWORD": 'say"when',
        "SIGNING_KEY": "first-line\nsecond-line",
        "SHORT_TOKEN": "step",
        "TOKENIZERS_PARALLELISM": "disabled",
        "AWS_WEB_IDENTITY_TOKEN_FILE": "/var/run/token",
        "GOOGLE_APPLICATION_CREDENTIALS": __file__,
    }
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("key abc/def+ghi, abc/def+ghi-and-more", "key ***, ***"),
        ("in a URL abc%2Fdef%2Bghi", "in a URL ***"),
        ('{"in JSON": "say\\"when"} second-line', '{"in JSON": "***"} ***'),
        ("github://org:repo@main/a", "github://org:repo@main/a"),
        ("sftp://ann:p@ss@host/a@b: refused", "sftp://ann:***@host/a@b: refused"),
        ("s3://AKID:wJalr/K7MD+bPx@bucket/a", "s3://AKID:***@bucket/a"),
        ("https://ghp_abc@host/repo", "https://***@host/repo"),
        ("'http://h/a?X-Amz-Credential=AK%2F1&v=2'", "'http://h/a?X-Amz-Credential=***&v=2'"),
        ("https://h/a?sv=1&sig=abc%3D next", "https://h/a?sv=1&sig=*** next"),
        ("Authorization: Bearer 0123456789abcdef.x", "Authorization: Bearer ***"),
    ],
)
def test_a_secret_is_masked(text, expected):
    assert redact(text) == expected


def test_what_only_resembles_a_secret_stays():
    text = (
        f"step 3 disabled /var/run/token {__file__} hf://org/name@main abfs://box@account/a "
        "http://host:9000/a@b ann@host tokens=5"
    )
    assert redact(text) == text


def test_a_report_loses_its_secrets_and_keeps_the_rest():
    def report(uri):
        notices = [Notice(number=1, reason="A", message=uri)]
        trouble = Trouble(reason="B", message=uri)
        return Report(
            session="s",
            phase="Failed",
            reason="C",
            message=uri,
            notices=notices,
            saves_behind=trouble,
        )

    assert without_secrets(report("ftp://a:pw@h")) == report("ftp://a:***@h")
