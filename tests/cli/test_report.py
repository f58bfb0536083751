"""`outlast report`, on outputs that are whole, old, remote or broken."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.main import main
from outlast_core import storage
from tests.core.output.test_old_outputs import OUTPUT as OLD_OUTPUT
from tests.observability.report.script import Script, started


@pytest.fixture
def report(monkeypatch, capsys, tmp_path):
    """Gives the exit status and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["outlast", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_an_output_of_the_first_release_opens(report):
    status, said = report(OLD_OUTPUT)
    assert (status, said.splitlines()[-1]) == (0, "Wrote report.html")
    page = Path("report.html").read_text()
    assert "<b>6</b> <small>of 60" in page
    assert "Gradient norm" in page


def test_it_reads_from_and_writes_to_s3(report, s3):
    output = started(f"{s3}/run", steps=9).train(4).lose().launch().train(5).finish().store()
    assert report(output, "--to", f"{s3}/run.html") == (
        0,
        f"run: Finished. Trained 9 steps and wrote its model.\nWrote {s3}/run.html\n",
    )
    assert b"lost node-3" in storage.read(f"{s3}/run.html")
    assert report(f"{s3}/other") == (
        2,
        f"error: {s3}/other is not a job's output: it does not exist\n",
    )


@pytest.mark.parametrize(("steps", "text"), [(0, "No step yet"), (1, "Gradient norm")])
def test_a_job_that_has_hardly_begun_gets_a_page(report, steps, text):
    assert report(started("out").train(steps).store(), "-o", "new/page.html")[0] == 0
    assert text in Path("new/page.html").read_text()


def _append(pattern, text):
    def damage(output):
        with next(output.glob(pattern)).open("a") as file:
            file.write(text)

    return damage


def _empty(output):
    shutil.rmtree(output)
    output.mkdir()


def _replace_with_a_file(output):
    shutil.rmtree(output)
    output.touch()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "out is not a job's output: it does not exist"),
        (_empty, "out is not a job's output: it has no log/"),
        (_replace_with_a_file, "out is not a job's output: it is a file"),
        (_append("history/*", '{"step": 4, "lo'), "from-000000001.jsonl, line 4: is damaged"),
        (_append("history/*", '{"step": 4}\n'), "from-000000001.jsonl, line 4: is damaged"),
        (_append("log/*1.json", "}"), "out/log/000000001.json is damaged, or was written by a"),
        (lambda out: (out / "log/000000000.json").unlink(), "000000000.json is missing"),
    ],
)
def test_a_broken_output_is_named_and_no_page_is_written(report, damage, message):
    damage(Path(started("out").train(3).store()))
    status, said = report("out")
    assert (status, said.count("\n")) == (2, 1)
    assert said.startswith("error: out")
    assert message in said
    assert not Path("report.html").exists()


def test_a_damaged_stored_log_costs_only_its_own_lines(report):
    output = Path(started("out").train(3).lose().launch().train(3).store())
    log = next(output.glob("logs/*"))
    log.write_bytes(b'\xff\x00\n{"time":"9Z","reason":"Bad"}\n' + log.read_bytes())
    assert report("out")[0] == 0
    assert "lost node-3" in Path("report.html").read_text()


def test_a_page_that_cannot_be_written_and_too_many_outputs_are_refused(report):
    assert report(Script("out").store(), "--to", "out") == (
        2,
        "error: cannot write out: Is a directory\n",
    )
    assert report(*range(9)) == (2, "error: a report compares at most 8 outputs\n")


def test_no_secret_reaches_the_page_or_the_terminal(tmp_path):
    secret, uri = "hush<&>hush-1234", "https://me:hushpassword@store/data?sig=hushsignature"
    script = started(tmp_path / f"run-{secret}", data={"sources": [{"uri": uri}]}).train(3)
    script.warn(f"RankFailed: {uri} refused {secret}").warn(f"Straggler: {'x' * 390}{secret}")
    script.say(f"Failed (InvalidInput): {uri} refused {secret}")
    said = subprocess.check_output(
        [sys.executable, "-m", "outlast", "report", script.store()],
        cwd=tmp_path,
        env=os.environ | {"HF_TOKEN": secret},
        text=True,
    )
    for text in said, (tmp_path / "report.html").read_text():
        assert "hush" not in text
        assert "run-***" in text
        assert "https://me:***@store/data?sig=*** refused ***" in text


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(
    "values",
    [
        {"seconds": 0, "loss": 0.0, "grad_norm": 0.0, "learning_rate": 0.0},
        {"seconds": 1, "loss": math.nan, "grad_norm": math.inf},
        {"seconds": 3000, "loss": 1e30},
    ],
)
def test_odd_numbers_are_drawn_without_a_complaint(report, values):
    assert report(started("out").train(100, **values).store())[0] == 0
    assert "<b>100</b> <small>of 1,000" in Path("report.html").read_text()


def test_it_shows_each_sources_latest_bits_per_byte(report):
    script = started("out")
    for bits in 3.0, 2.125:
        values = {"validation_bits_per_byte_by_source": {"<zh>": bits, "en": 1.5}}
        script.train(1, validation_loss=1.0, validation_bits_per_byte=2.0, **values).train(1)
    assert report(script.store())[0] == 0
    page = Path("report.html").read_text()
    for text in "Validation bits per byte", "Validation at step 3", "&lt;zh&gt;", ">2.125<":
        assert text in page
