"""Nodes, ranks and a store, played by hand against the real coordinator."""

from collections import defaultdict

from outlast_core.attempt import KeptSteps, SnapshotPiece
from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import RankFile
from outlast_core.planning.devices import cpu_device
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import USABLE_SHARE
from outlast_core.planning.planner import NothingFitsError, Plan
from outlast_core.policy import actions as act
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.health import Pulse
from outlast_core.policy.job_state import JobState
from outlast_core.policy.past import Past
from outlast_core.policy.running import Failure
from outlast_core.policy.spikes import Step

DEVICE = cpu_device(10_000)
NEEDS = {"none": 8000, "selective": 7500, "full": 4000}
TICKS = 4


class World:
    """A step takes a second. A copy, a self-test, an upload and a commit take a quarter of one.

    It checks that a node has whatever it is asked for, and only as many slots as an agent.
    """

    def __init__(
        self,
        count=3,
        minimum=1,
        steps=100,
        interval=10,
        fits_on=1,
        cost=0.001,
        keep_every=None,
        new_data_steps=(),
        **answer,
    ):
        def plan(nodes, device):
            fitting = [k for k, need in NEEDS.items() if need <= USABLE_SHARE * device.memory_bytes]
            if nodes < fits_on or not fitting:
                raise NothingFitsError(f"needs {fits_on} nodes")
            layout = Layout(
                dp=nodes, tp=1, stage_layers=(1,), micro_batch_size=1, recompute=fitting[0]
            )
            need = NEEDS[fitting[0]]
            return Plan(layout=layout, nodes=nodes, memory_bytes=need, step_seconds=1, mfu=0.5)

        self._settings = {"steps": steps, "count": count, "minimum": minimum, "workers": 1}
        self._settings |= {"max_interval": interval, "plan": plan}
        self.now, self.steps, self.cost, self._answer = 0.0, steps, cost, answer
        self.store_up, self.loss = True, lambda step, batch: 3.0
        self.actions, self.taken, self.commits, self.rollback = [], [], {}, None
        self.silent, self.hung, self.slow, self.unfit, self.full = set(), set(), set(), set(), set()
        self.held, self._own, self._seals = defaultdict(set), set(), {}
        self.unreachable, self.places, self.device = set(), {}, DEVICE
        self._joined = self._epoch = 0
        self.kept_steps, self._new_data_steps = KeptSteps(every=keep_every), [*new_data_steps]
        self._start_head()

    @property
    def nodes(self):
        return list(self.job.roster.nodes)

    @property
    def training(self):
        return self.job.running.launch.nodes if self.job.running else ()

    @property
    def repeated(self):
        return len(self.taken) - len(set(self.taken))

    def join(self, nodes=1, machine=None):
        for _ in range(nodes):
            self._joined += 1
            self.connect(f"n{self._joined}", machine)
        self.settle()

    def connect(self, name, machine=None):
        """A node that was there before brings what it held."""
        keeper = self.job.keeper
        self.silent.discard(name)
        self.coordinator.node_connected(name, machine or name)
        for share in self.held[name]:
            manifest = self._seals[share.snapshot]
            keeper.adopt(share.snapshot, manifest, manifest.layout.world_size, self.now)
            keeper.snapshots.add_holder(share, name)
        self._examine(name)

    def kill(self, *names):
        for name in names:
            self.held.pop(name, None)
            self.coordinator.node_lost(name, "killed")
        self.settle()

    def replace_head(self):
        names = self.nodes
        self._start_head()
        for name in names:
            self.connect(name)
        self.settle()

    def fail(self, cause, message="boom", on=0, wait=True, **details):
        """An exception counts only once no other fault has explained it, which `wait` awaits."""
        if running := self.job.running:
            self._launch = None
            failure = Failure(cause, message, running.launch.nodes[on], **details)
            self.coordinator.triage.rank_failed(running, failure)
            self.settle()
            while cause == "error" and wait and self.job.running is running:
                self._tick()

    def run(self, seconds):
        for _ in range(round(seconds * TICKS)):
            self._tick()
            if self._launch and self.job.running and self.now % 1 == 0:
                self._work(self.job.running)
            self.settle()

    def run_to_end(self):
        while not self.coordinator.ended:
            assert self.now < 3000, self.coordinator.state
            self.run(1)
        return self.coordinator.state[0]

    def of_kind(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def warnings(self):
        return [note.reason for note in self.of_kind(act.Announce) if note.warning]

    def settle(self):
        self.job.roster.topology.learn(self.places)
        for action in self.coordinator.decide():
            self.actions.append(action)
            match action:
                case act.Launch(start=start):
                    assert self._launch is None
                    self._check_start(action)
                    self._launch, self._wish = action, "save"
                    self._step, self._work_done = start.step if start else 0, 0
                case act.Abort():
                    self._launch = None
                case act.AskToSave():
                    self._wish = "stop" if action.stop else self._wish or "save"
                case act.Keep(node, shares, before):
                    self._seals |= action.manifests
                    kept = {s for s in self.held[node] if s in shares or s.snapshot >= before}
                    self.held[node] = kept
                case act.Release():
                    self.held.pop(action.node, None)
                case act.Announce():
                    pass
                case _:
                    self._chores.append(action)

    def _tick(self):
        self.now += 1 / TICKS
        self.coordinator.set_time(self.now)
        for name in set(self.nodes) - self.silent:
            self.coordinator.silences.heard(name)
        self._do_chores()
        self.settle()

    def _start_head(self):
        self._epoch += 1
        past = Past(
            epoch=self._epoch,
            checkpoints=list(self.commits),
            rollback=self.rollback,
            new_data_steps=self._new_data_steps,
        )
        self.job = JobState(**self._settings, past=past, now=self.now)
        self.job.keeper.kept_steps = self.kept_steps
        self.coordinator = Coordinator(self.job, **self._answer)
        self._launch, self._wish, self._chores = None, None, []

    def _check_start(self, launch):
        for place, source in enumerate(launch.sources):
            assert act.Share(launch.start, place) in self.held[source]
        if not launch.sources:
            assert launch.start == max(self.commits, default=None)

    def _examine(self, name):
        if name in self.unfit:
            self.coordinator.node_unfit(name, "2 times 2 is 5")
        else:
            self.coordinator.node_ready(name, self.device)

    def _work(self, running):
        launch, coordinator = running.launch, self.coordinator
        if self.silent & running.waits_for:
            return
        if launch.task == "export":
            for rank in range(len(launch.nodes)):
                coordinator.rank_exported(running, rank)
            return
        stuck = self.hung & set(launch.nodes)
        self._work_done += not stuck
        for rank, name in enumerate(launch.nodes):
            busy = self._work_done * (3 if name in self.slow else 1)
            done = {"ticks": self._work_done, "work": self._work_done, "busy_seconds": busy}
            running.watch.pulse(rank, Pulse(excused=False, waiting=name not in stuck, **done))
        last = self._step + 1 == self.steps or self._wish == "stop"
        room = all(map(self._has_slot, launch.nodes))
        forced = last or self._step + 1 in self.kept_steps
        if not stuck and (room or not forced):
            self._take_step(running, save=room and bool(self._wish or forced), last=last)

    def _has_slot(self, name):
        used = [share for share in self.held[name] if (name, share) in self._own]
        uploading = self.job.keeper.saves.uploading
        return sum(not uploading or s.snapshot != uploading.snapshot.id for s in used) < 2

    def _take_step(self, running, save, last):
        step = self._step = self._step + 1
        skipped = self.rollback.skipped if self.rollback else []
        loss = self.loss(step, step + sum(p.skip_steps for p in skipped if p.from_step <= step))
        if loss is None:
            self.fail("notFinite", f"step {step} has the loss nan", step=step)
            return
        self.taken.append(step)
        self.coordinator.step_done(running, Step(step, loss, 1.0))
        if not (save and self.job.running):
            return
        self._wish, snapshot = None, CheckpointId(self._epoch, running.launch.attempt, step)
        for rank, name in enumerate(running.launch.nodes):
            self.held[name].add(share := act.Share(snapshot, rank))
            self._own.add((name, share))
            file = RankFile(size=1, checksum=snapshot.name)
            piece = {"step": step, "rank": rank, "file": file, "last": last, "cost": self.cost}
            self.coordinator.piece_ready(
                running, SnapshotPiece(total_tokens=0, path="slot", tensors={}, **piece)
            )

    def _do_chores(self):
        chores, self._chores = self._chores, []
        self._chores += [chore for chore in chores if not self._do(chore)]

    def _do(self, chore):
        """Returns whether it is over."""
        keeper, up = self.job.keeper, set(self.nodes) - self.silent
        match chore:
            case act.Examine(node):
                if node in up:
                    self._examine(node)
            case act.Copy(share, source, target):
                if {source, target} <= up and keeper.snapshots.copying.get(share) == chore:
                    assert share in self.held[source]
                    if target in self.full or source in self.unreachable:
                        keeper.copy_failed(target, share, "no", target in self.full, self.now)
                    else:
                        self.held[target].add(share)
                        keeper.copied(target, share, 0.0)
            case _ if not self.store_up:
                keeper.saves.delayed("the store is down")
                return False
            case act.Upload(checkpoint, sources):
                save = keeper.saves.uploading
                for place, node in enumerate(sources):
                    if (
                        node in up
                        and save
                        and save.snapshot.id == checkpoint
                        and place in save.owing
                    ):
                        assert act.Share(checkpoint, place) in self.held[save.owing[place]]
                        keeper.uploaded(act.Share(checkpoint, place), self.cost)
            case act.CommitCheckpoint(checkpoint, manifest):
                assert {file.checksum for file in manifest.files} == {checkpoint.name}
                self.commits[checkpoint] = self.now
                self.coordinator.committed(checkpoint, self.commits)
            case act.RecordRollback(entry):
                self.rollback = entry
                self.commits = {c: at for c, at in self.commits.items() if c.step < entry.from_step}
                self.coordinator.rolled_back(entry, self.commits)
            case act.FinishRun():
                self.coordinator.finished()
        return True


def started(spares=0, **settings):
    world = World(**settings)
    world.join(world.job.roster.count + spares)
    return world


def sizes(world):
    return [len(launch.nodes) for launch in world.of_kind(act.Launch) if launch.task == "train"]
