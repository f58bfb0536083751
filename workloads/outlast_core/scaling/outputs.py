"""Finished runs from jobs' outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.output.history import read_history
from outlast_core.output.keeping import open_output
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.scaling_laws import model_scale
from outlast_core.scaling.measurements import Measurement, Measurements


class _Finished(NamedTuple):
    output: str
    job: ResolvedJob
    last_step: dict[str, Any]


def read_outputs(places: Sequence[str], source: str | None = None) -> Measurements:
    """A place is an output or a folder of them. `source` names one validation source."""
    runs, notes = [], []
    for output in dict.fromkeys(each for place in places for each in _outputs_at(place)):
        log = open_output(output)
        job, steps = log.job, log.job.training.steps
        if job.objective != "pretrain" or job.weights or not job.data.validation:
            raise InputError(f"{output}: a fit needs pretraining from scratch, with validation")
        last = next(iter(read_history(output, steps, log.cuts)[-1:]), {})
        if last.get("step") != steps or "validationLoss" not in last:
            notes.append(f"{output}: left out, since it has not taken its last step")
            continue
        runs.append(_Finished(output, job, last))
        if (epochs := last["totalTokens"] / sum(each.tokens for each in job.data.sources)) > 1:
            notes.append(f"{output}: read its data {epochs:.2f} times, which the laws leave out")
    _check_comparable(runs)
    in_bits = all("validationBitsPerByte" in run.last_step for run in runs)
    name = "validationBitsPerByte" if in_bits or source else "validationLoss"
    measured = [_measurement(run, _loss(run, name, source)) for run in runs]
    return Measurements(measured, "flopsPerToken", name, notes)


def _outputs_at(place: str) -> list[str]:
    names = storage.names(place)
    inner = [] if "log" in names else [storage.join(place, name) for name in sorted(names)]
    return [each for each in inner if _has_log(each)] or [place.rstrip("/") or place]


def _has_log(folder: str) -> bool:
    files, path = storage.locate(storage.join(folder, "log"))
    with storage.reaching(folder):
        return bool(files.isdir(path))


def _check_comparable(runs: list[_Finished]) -> None:
    def terms(job: ResolvedJob) -> dict[str, object]:
        data = job.data
        return {
            "data.validation": [(each.key, each.weight) for each in data.validation],
            "data.sequenceLength": data.sequence_length,
            "model.tokenizer": data.tokenizer_digests,
            "training.validationSamples": min(
                job.training.validation_samples,
                sum(each.samples(data.sequence_length) for each in data.validation),
            ),
        }

    for run in runs[1:]:
        for field, value in terms(run.job).items():
            if value != terms(runs[0].job)[field]:
                raise InputError(
                    f"{runs[0].output} and {run.output} differ in spec.{field}, so they were not "
                    "scored on the same samples"
                )


def _loss(run: _Finished, name: str, source: str | None) -> float:
    if source is None:
        return float(run.last_step[name])
    by_source = run.last_step.get("validationBitsPerByteBySource", {})
    if source not in by_source:
        known = ", ".join(by_source) or "none"
        raise InputError(f"--source {source}: {run.output} has bits per byte for {known}")
    return float(by_source[source])


def _measurement(run: _Finished, loss: float) -> Measurement:
    training, length = run.job.training, run.job.data.sequence_length
    scale, tokens = model_scale(run.job.model, length), run.last_step["totalTokens"]
    batch, rate = training.batch_size_at(training.steps), training.peak_rate_at(training.steps)
    return Measurement(run.output, scale * tokens, scale, tokens, loss, batch * length, rate)
