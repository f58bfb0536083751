"""The job that a spec comes to, for a command that must leave the spec's output alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from outlast_api.chains import Link
from outlast_api.job import NO_TOKEN_CACHE
from outlast_core.data.prepared import PreparedSource
from outlast_core.output.checks import check_same_job
from outlast_core.output.edits import is_edited, new_sources
from outlast_core.output.log import RunLog
from outlast_core.planning.course import on_course
from outlast_core.planning.resolved import ResolvedJob
from outlast_corpus.further import prepare_further
from outlast_corpus.sources import Progress
from outlast_runtime.preparation import new_job


@contextmanager
def rehearsed(link: Link, progress: Progress) -> Iterator[tuple[ResolvedJob, str]]:
    """With the output to read it from. What is not prepared yet goes to a temporary folder."""
    spec, log = link.job.spec, RunLog(link.job.spec.output)
    with TemporaryDirectory() as scratch:
        aside = spec.model_copy(update={"output": scratch, "token_cache": NO_TOKEN_CACHE})
        if not log.creation:
            yield new_job(aside, progress, link.parent_output), scratch
            return
        check_same_job(log, spec)
        job = log.course
        if is_edited(log, spec):
            wanted = {k: each for k, each in new_sources(log, spec).items() if k not in log.added}
            made = prepare_further(wanted, aside, job, spec.output, progress)
            job = on_course(spec, job, log.added | {k: _in(scratch, s) for k, s in made.items()})
        yield job.skipping(log.skipped), spec.output


def _in(folder: str, source: PreparedSource) -> PreparedSource:
    shards = [
        shard.model_copy(update={"prefix": f"{folder}/{shard.prefix}"}) if shard.is_own else shard
        for shard in source.shards
    ]
    return source.model_copy(update={"shards": shards})
