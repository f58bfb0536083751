"""Nodes, ranks and a store, played by hand against the real coordinator."""

from outlast_api.report import ENDED
from outlast_core.attempt import SnapshotPiece
from outlast_core.output.manifest import RankFile
from outlast_core.planning.devices import cpu_device
from outlast_core.planning.layout import Layout
from outlast_core.planning.planner import NothingFitsError, Plan
from outlast_core.policy import actions as act
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.roster import Roster


class World:
    """A step takes a second. So do an upload and a commit, while the store is up."""

    def __init__(self, count=3, minimum=1, steps=100, interval=10, fits_on=1):
        def plan(nodes, _device):
            if nodes < fits_on:
                raise NothingFitsError(f"needs {fits_on} nodes")
            layout = Layout(dp=nodes, tp=1, stage_layers=(1,), micro_batch_size=1)
            return Plan(layout=layout, nodes=nodes, memory_bytes=1, step_seconds=1, mfu=0.5)

        self.coordinator = Coordinator(
            steps=steps,
            interval=interval,
            epoch=1,
            last_attempt=0,
            roster=Roster(count, minimum),
            checkpoints=[],
            plan=plan,
        )
        self.now, self.steps, self.store_up = 0.0, steps, True
        self.actions, self.taken, self.commits, self.silent = [], [], {}, set()
        self._launch = self._wish = None
        self._step, self._joined, self._store_work = 0, 0, []

    def join(self, nodes=1):
        for _ in range(nodes):
            self._joined += 1
            name = f"n{self._joined}"
            self.coordinator.node_connected(name)
            self.coordinator.node_ready(name, cpu_device(1), self.now)
        self.settle()

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            for name in self.coordinator.roster.nodes.keys() - self.silent:
                self.coordinator.node_heard(name)
            self.coordinator.time_passed(1)
            if self.store_up:
                self._store()
            self.settle()
            if self._launch and not self.silent & set(self._launch.nodes):
                self._work(self._launch)
            self.settle()

    def run_to_end(self):
        while self.coordinator.phase not in ENDED:
            assert self.now < 5000, self.coordinator.state
            self.run(1)
        return self.coordinator.phase

    def fail(self, cause, message="boom"):
        self._launch = None
        self.coordinator.rank_failed(self.coordinator.attempt, cause, message, self.now)
        self.settle()

    def of_kind(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]

    def settle(self):
        for action in self.coordinator.decide(self.now):
            self.actions.append(action)
            match action:
                case act.Launch(checkpoint=checkpoint):
                    assert self._launch is None
                    assert checkpoint in self.commits if self.commits else checkpoint is None
                    self._launch, self._wish = action, None
                    self._step = checkpoint.step if checkpoint else 0
                case act.Abort():
                    self._launch = None
                case act.AskToSave():
                    self._wish = action
                case act.Upload() | act.CommitCheckpoint() | act.FinishRun():
                    self._store_work.append(action)

    def _work(self, launch):
        ranks = range(launch.layout.world_size)
        if launch.task == "export":
            for rank in ranks:
                self.coordinator.rank_exported(launch.attempt, rank)
            return
        self._step += 1
        self.taken.append(self._step)
        self.coordinator.step_done(launch.attempt, self._step, self.now)
        wish, self._wish = self._wish, None
        last = self._step == self.steps or bool(wish and wish.stop)
        for rank in ranks if wish or last else ():
            piece = SnapshotPiece(
                step=self._step,
                total_tokens=0,
                rank=rank,
                path="slot",
                file=RankFile(size=1, checksum=f"{launch.attempt}-{self._step}"),
                tensors={},
                last=last,
            )
            self.coordinator.piece_ready(launch.attempt, piece, self.now)

    def _store(self):
        work, self._store_work = self._store_work, []
        for action in work:
            match action:
                case act.Upload():
                    for name in set(action.nodes) & self.coordinator.roster.nodes.keys():
                        if name not in self.silent:
                            self.coordinator.uploaded(name, action.checkpoint)
                case act.CommitCheckpoint(checkpoint=checkpoint, manifest=manifest):
                    sums = [f"{checkpoint.attempt}-{checkpoint.step}"] * manifest.layout.world_size
                    assert [file.checksum for file in manifest.files] == sums
                    self.commits[checkpoint] = self.now
                    self.coordinator.committed(checkpoint, self.commits)
                case act.FinishRun():
                    self.coordinator.finished()
