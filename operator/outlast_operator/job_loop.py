"""One job's loop: gather, call `reconcile`, apply."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError
from yarl import URL

from outlast_api.launch import CONTROL_PORT
from outlast_api.model_spec import JobReference
from outlast_api.report import Report
from outlast_api.status import FINAL_PHASES, JobStatus
from outlast_operator.identity import Identity, Json
from outlast_operator.kube import Kube, RefusedError
from outlast_operator.logs import job_logger
from outlast_operator.nodes import Node
from outlast_operator.observation import Claim, Observation, Pod, Refusal
from outlast_operator.parents import awaited, is_awaited
from outlast_operator.reconcile import Decision, cluster_view, reconcile, stored_status
from outlast_operator.settings import OperatorSettings
from outlast_operator.tally import Tally

POLL_SECONDS = 2
# A watch that reconnects does not say what was deleted meanwhile.
REREAD_SECONDS = 60
AWAITED_SECONDS = 10
REPORT_TIMEOUT = aiohttp.ClientTimeout(total=5)


@dataclass(frozen=True)
class Context:
    """What all loops share."""

    settings: OperatorSettings
    key: bytes = field(repr=False)
    kube: Kube
    http: aiohttp.ClientSession
    nodes: dict[str, Node] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    """By the job's uid."""
    tally: Tally = field(default_factory=Tally)


class JobLoop:
    def __init__(self, context: Context, identity: Identity) -> None:
        self.identity = identity
        self._context = context
        self._log = job_logger(identity)
        self._changed = asyncio.Event()
        self._job: Json | None = None
        self._pods: list[Json] = []
        self._read_at = 0.0
        self._refusal: Refusal | None = None
        self._written: datetime | None = None
        self._pause: float = POLL_SECONDS

    def wake(self) -> None:
        """Makes the loop read the job and its pods again, now."""
        self._changed.set()

    def knows(self, job: Json) -> bool:
        """Whether this is the version last read or written, so that its event is no news."""
        version = job["metadata"]["resourceVersion"]
        return self._job is not None and self._job["metadata"]["resourceVersion"] == version

    def uses(self, machine: str) -> bool:
        return any(pod["spec"].get("nodeName") == machine for pod in self._pods)

    async def run(self) -> None:
        """Returns when the job is gone, or has ended and nothing is left to delete."""
        while True:
            try:
                with self._context.tally.timing_a_pass():
                    if not (await self._pass() or self._changed.is_set()):
                        return
            except Exception:
                self._log.exception("will try again")
                await asyncio.sleep(POLL_SECONDS)
                self.wake()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), self._pause)

    async def _pass(self) -> bool:
        """Returns whether there may be more to do."""
        if (
            self._changed.is_set()
            or not self._job
            or time.monotonic() > self._read_at + REREAD_SECONDS
        ):
            await self._read()
        job, claims, uid = self._job, self._context.claims, self.identity.uid
        if job is None:
            claims.pop(uid, None)
            return False
        now = datetime.now(UTC).replace(microsecond=0)
        nodes = self._context.nodes
        pods = [Pod.of(pod, nodes, now) for pod in self._pods]
        ended = _has_ended(job)
        report, silence = (None, None) if ended else await self._ask_supervisor(job, pods)
        ancestors = await self._ancestors(job)
        rivals = [claim for other, claim in claims.items() if other != uid]
        heard = report, silence, self._refusal, ancestors, rivals, self._written
        seen = Observation(self.identity, job, pods, nodes, now, *heard)
        decision = reconcile(seen, self._context.settings)
        claims.pop(uid, None)
        if decision.claim:
            claims[uid] = decision.claim
        await self._apply(job, decision, now)
        self._pause = POLL_SECONDS
        if decision.expiry:
            await self._expire(job, (decision.expiry - now).total_seconds())
        return bool(pods or decision.expiry or not (ended and _has_ended(self._job or job)))

    async def _expire(self, job: Json, seconds_left: float) -> None:
        kube = self._context.kube
        if seconds_left > 0:
            self._pause = seconds_left
        elif is_awaited(job, await kube.all_jobs(self.identity.namespace)):
            self._pause = AWAITED_SECONDS
        else:
            self._log.info("deleting the job, whose time to live is over")
            await kube.delete_job(job)
            self._read_at = -math.inf

    async def _read(self) -> None:
        self._changed.clear()
        self._read_at = time.monotonic()
        before, self._job = self._job, await self._context.kube.job(self.identity)
        self._context.tally.see(self.identity, self._job)
        self._pods = await self._context.kube.pods(self.identity)
        if before and self._job and before["spec"] != self._job["spec"]:
            self._refusal = None

    async def _ancestors(self, job: Json) -> dict[JobReference, Json]:
        found: dict[JobReference, Json] = {}
        latest: Json | None = job
        while latest and (parent := awaited(latest)) and parent not in found:
            latest = await self._context.kube.named_job(
                parent.kind, self.identity.namespace, parent.name
            )
            found |= {parent: latest} if latest else {}
        return found

    async def _ask_supervisor(self, job: Json, pods: list[Pod]) -> tuple[Report | None, str | None]:
        """The report, or why a running head gave none."""
        heads = (
            pod for pod in pods if pod.role == "head" and pod.name.startswith(self.identity.stem)
        )
        address = next((head.address for head in heads if head.address), None)
        if address is None:
            return None, None
        try:
            async with self._context.http.post(
                URL.build(scheme="http", host=address, port=CONTROL_PORT, path="/report"),
                json=cluster_view(job, pods).model_dump(),
                headers={"Authorization": f"Bearer {self.identity.token}"},
                timeout=REPORT_TIMEOUT,
                # The head runs a user's image, which must not send the operator elsewhere.
                allow_redirects=False,
                raise_for_status=True,
            ) as response:
                return Report.model_validate_json(await response.read()), None
        except TimeoutError:
            return None, f"no answer on port {CONTROL_PORT}"
        except (aiohttp.ClientError, ValidationError) as error:
            return None, str(error)

    async def _apply(self, job: Json, decision: Decision, now: datetime) -> None:
        kube = self._context.kube
        # Events go first: one made twice is refused by its name, but one missed would be lost.
        for event in decision.events:
            try:
                await kube.create(event)
            except RefusedError as error:
                self._log.warning("an event was refused: %s", error)
        if decision.status != stored_status(job):
            self._job, self._written = await kube.store_status(job, decision.status), now
            if self._job:
                self._stored(stored_status(job), self._job)
        if self._job is None or decision.delete or decision.create:
            self.wake()  # what was read is out of date
        if self._job is None:
            return
        for pod in decision.delete:
            self._log.info("deleting pod %s", pod.name)
            self._context.tally.count_pod_write("delete")
            await kube.delete_pod(self.identity.namespace, pod.name, pod.grace_seconds)
        if decision.create:
            self._refusal = await self._create(decision.create)

    def _stored(self, before: JobStatus, job: Json) -> None:
        self._context.tally.see(self.identity, job)
        status = stored_status(job)
        if (status.phase, status.reason) != (before.phase, before.reason):
            self._log.info("%s (%s)", status.phase, status.reason)

    async def _create(self, objects: list[Json]) -> Refusal | None:
        for body in objects:
            if body["kind"] == "Pod":
                self._context.tally.count_pod_write("create")
            try:
                await self._context.kube.create(body)
            except RefusedError as error:
                return Refusal(str(error), error.malformed, datetime.now(UTC))
        return None


def _has_ended(job: Json) -> bool:
    return job.get("status", {}).get("phase") in FINAL_PHASES
