"""`v0.1.0/` is the log and the history of a job that Outlast 0.1.0 stopped after six steps."""

from pathlib import Path

from outlast_api.validation import parse_job
from outlast_core.output.checks import check_same_job
from outlast_core.output.history import read_history
from outlast_core.output.log import RunLog
from tests.jobs import small_job

OUTPUT = str(Path(__file__).parent / "v0.1.0")


def test_an_output_of_the_first_release_opens_and_belongs_to_its_job():
    data = {
        "sequenceLength": 128,
        "maskBetweenDocuments": True,
        "sources": [{"uri": "/outlast/workloads/**/*.py"}],
        "validation": [{"uri": "/outlast/crds/**/*.py"}],
    }
    training = {"steps": 60, "globalBatchSize": 4, "learningRate": 3e-3, "precision": "fp32"}
    model = {"preset": "tiny", "tokenizer": "bytes"}
    spec = parse_job(small_job(OUTPUT, model=model, data=data, training=training)).spec
    log = RunLog(OUTPUT)
    check_same_job(log, spec, checkpoint_seen=6)
    assert (log.job.objective, max(log.checkpoints).step) == ("pretrain", 6)
    assert [step["step"] for step in read_history(OUTPUT)] == [1, 2, 3, 4, 5, 6]
