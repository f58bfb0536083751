"""The supervisor's connections to its agents: turns the policy's actions into messages."""

from dataclasses import dataclass, field
from functools import partial

from outlast_core.attempt import Attempt, InMemory
from outlast_core.data.prepared import PreparedData
from outlast_core.output.history import Segment
from outlast_core.output.log import CheckpointId
from outlast_core.output.writer import RunWriter
from outlast_core.policy import actions as act
from outlast_runtime import messages
from outlast_runtime.channel import Channel
from outlast_runtime.log_records import origin
from outlast_runtime.piece_server import piece_uri


@dataclass
class Link:
    channel: Channel
    server: str
    seals_sent: set[CheckpointId] = field(default_factory=set)
    rows_sent: dict[Segment, int] = field(default_factory=dict)


class AgentLinks:
    def __init__(self, writer: RunWriter, workers: int, token: str) -> None:
        self.links: dict[str, Link] = {}
        self._writer, self._workers, self._token = writer, workers, token
        self._seals: dict[CheckpointId, str] = {}

    def send(self, nodes: tuple[str, ...], message: messages.Message) -> None:
        for name in nodes:
            if link := self.links.get(name):
                link.channel.send(message)

    def carry_out(self, action: act.NodeAction) -> None:
        match action:
            case act.Launch():
                self._launch(action)
            case act.AskToSave():
                self.send((action.node,), messages.Wish(stop=action.stop))
            case act.Abort():
                self.send(action.nodes, messages.Abort(stack_of=action.stack_of))
            case act.Examine():
                self.send((action.node,), messages.Examine())
            case act.Keep():
                self._keep(self.links[action.node], action)
            case act.Copy():
                server = self.links[action.source].server
                self.send((action.target,), messages.Copy(share=action.share, server=server))
            case act.Upload():
                self._upload(action)
            case act.Release():
                self.send((action.node,), messages.Release())

    def _launch(self, launch: act.Launch) -> None:
        origin.attempt = launch.attempt
        log, start = self._writer.log, launch.start
        snapshot = None
        if start and launch.manifest:
            servers = [self.links[name].server for name in launch.sources]
            ranks = range(launch.manifest.layout.world_size)
            files = [piece_uri(servers[rank // self._workers], start, rank) for rank in ranks]
            snapshot = InMemory(manifest=launch.manifest, files=files, token=self._token)
        no_shards = PreparedData(sequence_length=log.job.data.sequence_length)
        attempt = Attempt(
            job=log.job.model_copy(update={"data": no_shards}),
            output=log.output,
            layout=launch.layout,
            checkpoint=start.uri(log.output) if start and not snapshot else None,
            snapshot=snapshot,
            usual_grad_norm=launch.usual_grad_norm,
            kept_steps=self._writer.kept_steps,
        )
        order = partial(
            messages.Start, number=launch.attempt, task=launch.task, attempt=attempt, start=start
        )
        shared = attempt.model_dump_json()
        for place, name in enumerate(launch.nodes):
            if link := self.links.get(name):
                own = order(first_rank=place * self._workers)
                link.channel.send_encoded(messages.encode_around(own, "attempt", shared))

    def _keep(self, link: Link, keep: act.Keep) -> None:
        snapshots, backlog = (
            {share.snapshot for share in keep.shares},
            self._writer.history.backlog(),
        )
        seals = ",".join(self._seal(snapshot, keep) for snapshot in snapshots - link.seals_sent)
        history = []
        for segment, lines in backlog.items():
            sent = link.rows_sent.get(segment, 0)
            history.append(messages.Rows(segment=segment, start=sent, lines=lines[sent:]))
        link.seals_sent = snapshots
        link.rows_sent = {segment: len(lines) for segment, lines in backlog.items()}
        order = messages.Keep(shares=keep.shares, before=keep.before, seals=[], history=history)
        link.channel.send_encoded(messages.encode_around(order, "seals", f"[{seals}]"))

    def _seal(self, snapshot: CheckpointId, keep: act.Keep) -> str:
        """As JSON. A manifest grows with the job, and goes to every node."""
        if snapshot not in self._seals:
            self._seals = {id: seal for id, seal in self._seals.items() if id in keep.manifests}
            seal = messages.Seal(snapshot=snapshot, manifest=keep.manifests[snapshot])
            self._seals[snapshot] = seal.model_dump_json()
        return self._seals[snapshot]

    def _upload(self, upload: act.Upload) -> None:
        checkpoint = upload.checkpoint
        shares: dict[str, list[act.Share]] = {}
        for place, name in enumerate(upload.sources):
            shares.setdefault(name, []).append(act.Share(checkpoint, place))
        uri = checkpoint.uri(self._writer.log.output)
        for name, own in shares.items():
            self.send((name,), messages.Upload(shares=own, uri=uri))
