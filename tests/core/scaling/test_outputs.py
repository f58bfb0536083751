"""`outlast scaling fit` on jobs' outputs."""

import math
from pathlib import Path

import pytest

from outlast_api.validation import parse_job
from outlast_core.attempt import StepResult
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, Version
from outlast_core.output.history import HistoryWriter
from outlast_core.output.log import Creation, RunLog
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolve import resolve_job
from outlast_core.planning.scaling_laws import model_scale
from tests.jobs import small_job
from tests.observability.report.script import Script


def leave_output(output, layers, steps, bits, taken=None, samples=7):
    """Only the last step that it took is in its history."""
    job = small_job(output, steps)
    job["spec"]["model"]["shape"] |= {"layers": layers, "vocabSize": 300}
    job["spec"]["training"]["validationSamples"] = samples
    spec, version = parse_job(job).spec, Version(size=1, stamp="")
    shard = Shard(prefix="tokens/a", tokens=10**7, bin=version, idx=version)
    sources = [PreparedSource(field="", shards=[shard])]
    job = resolve_job(spec, PreparedData(sequence_length=32, sources=sources, validation=sources))
    RunLog(output).append(Creation(spec=spec, job=job))
    result = StepResult(
        **dict.fromkeys(["loss", "grad_norm", "learning_rate", "time", "sample_digest"], 1),
        step=taken or steps,
        step_tokens=7 * 32,
        total_tokens=7 * 32 * (taken or steps),
        validation_loss=9.0,
        validation_bits_per_byte=bits,
        validation_bits_per_byte_by_source={"zh": 2 * bits},
    )
    history = HistoryWriter(output, 1)
    history.add(result, 1, 1, Layout(dp=1, tp=1, stage_layers=(layers,), micro_batch_size=1))
    history.flush()
    return model_scale(job.model, 32)


def test_a_folder_of_outputs_gives_the_laws_of_its_finished_runs(outlast):
    for best in 2, 4, 8:
        for layers in best // 2, best, 2 * best:
            bits = 3 / best**0.2 + 0.1 * math.log(layers / best) ** 2
            scale = leave_output(f"runs/{best}-{layers}", layers, 100 * best**2 // layers, bits)
    leave_output("runs/unfinished", 2, 200, 0.1, taken=50)
    Path("runs/notes.txt").write_text("")
    found = outlast("scaling", "fit", "runs", "--json").json
    assert (found["a"], found["b"], found["loss"]["exponent"]) == pytest.approx((0.5, 0.5, -0.1))
    assert (found["runs"], found["lossName"]) == (9, "validationBitsPerByte")
    assert found["size"]["points"][-1] == pytest.approx([scale * 400 * 7 * 32, scale / 2])
    assert found["notes"] == ["runs/unfinished: left out, since it has not taken its last step"]
    chinese = outlast("scaling", "fit", "runs", "--source", "zh", "--json").json
    assert chinese["loss"]["coefficient"] == pytest.approx(2 * found["loss"]["coefficient"])
    assert "has bits per byte for zh" in outlast("scaling", "fit", "runs", "--source", "en").err


def test_runs_that_do_not_compare_are_refused(outlast):
    leave_output("runs/a", 2, 100, 3.0)
    leave_output("runs/b", 2, 100, 3.0, samples=8)
    assert "differ in spec.training.validationSamples" in outlast("scaling", "fit", "runs").err
    answer = outlast("scaling", "fit", Script("bare").claim().launch().train(1).store())
    assert "a fit needs pretraining from scratch, with validation" in answer.err
    Path("empty").mkdir()
    assert "empty is not a job's output" in outlast("scaling", "fit", "empty").err
