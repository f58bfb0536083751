"""The real supervisor, less Ray's head and the listing of the corpus. A program of its own."""

import asyncio
import os
import sys

from outlast_api.job import JobSpec
from outlast_api.launch import HeadSettings
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, Version
from outlast_core.output.log import Creation, RunLog
from outlast_core.output.logs import HEAD
from outlast_core.planning.resolve import resolve_job
from outlast_runtime import processes
from outlast_runtime.log_capture import LogCapture
from outlast_runtime.supervisor import Supervisor

CORPUS_TOKENS = 2 * 10**12


def corpus(spec: JobSpec, shards: int) -> PreparedData:
    """Only its record, which nothing here reads from."""

    def shard(number: int) -> Shard:
        version = Version(size=4 * CORPUS_TOKENS // shards, stamp=f"{number:032x}-64")
        prefix = f"s3://corpus/web/part-{number:06d}_text_document"
        return Shard(prefix=prefix, tokens=CORPUS_TOKENS // shards, bin=version, idx=version)

    source = PreparedSource(field="spec.data.sources[0]", shards=list(map(shard, range(shards))))
    return PreparedData(sequence_length=spec.data.sequence_length, sources=[source])


class SupervisorWithoutRay(Supervisor):
    async def _prepare(self, spec: JobSpec) -> RunLog:
        log = RunLog(spec.output)
        log.append(Creation(spec=spec, job=resolve_job(spec, corpus(spec, int(sys.argv[1])))))
        return log

    async def _keep_ray_head(self, spec: JobSpec, run_log: RunLog) -> None:
        self._open_to_agents(spec, run_log, ray_address="")
        await asyncio.Event().wait()


if __name__ == "__main__":
    supervisor = SupervisorWithoutRay(HeadSettings.from_environment(os.environ), LogCapture(HEAD))
    processes.run_service(supervisor.serve, on_termination=supervisor.terminate)
