"""An output with a log, and checkpoints whose files hold no tensors."""

from outlast_api.validation import parse_job
from outlast_core import storage
from outlast_core.attempt import StepResult
from outlast_core.data.prepared import PreparedData
from outlast_core.output.log import CheckpointId, Creation, RunLog
from outlast_core.output.manifest import Manifest
from outlast_core.output.writer import RunWriter
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolve import resolve_training
from outlast_core.planning.resolved import ResolvedJob
from tests.jobs import small_job

LAYOUT = Layout(dp=1, tp=1, stage_layers=(3,), micro_batch_size=1)


def spec_of(output):
    return parse_job(small_job(output)).spec


def claim(output, keep=3):
    log = RunLog(output)
    if not log.creation:
        spec = spec_of(output)
        model = spec.model.architecture(258)
        training = resolve_training(spec, model, None)
        job = ResolvedJob(model=model, data=PreparedData(sequence_length=32), training=training)
        log.append(Creation(spec=spec, job=job))
    return RunWriter(log, keep)


def upload(writer, step, attempt=1):
    checkpoint = CheckpointId(writer.log.epoch, attempt, step)
    storage.write(f"{checkpoint.uri(writer.log.output)}/rank-00000.safetensors", b"weights")
    return checkpoint


def commit(writer, checkpoint, damaged=()):
    manifest = Manifest(step=checkpoint.step, total_tokens=0, layout=LAYOUT, tensors={}, files=[])
    writer.commit(checkpoint, manifest, damaged)
    return checkpoint


def save(writer, step, attempt=1):
    return commit(writer, upload(writer, step, attempt))


def result(step, loss=1.0):
    return StepResult(
        step=step,
        loss=loss,
        grad_norm=1,
        learning_rate=1,
        step_tokens=1,
        total_tokens=step,
        time=0,
        sample_digest=0,
    )
