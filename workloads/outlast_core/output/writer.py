"""The one writer of an output: claims it, commits checkpoints and prunes them."""

import contextlib
import time
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from outlast_core import storage
from outlast_core.attempt import KeptSteps, SnapshotPiece
from outlast_core.output.history import HistoryWriter, segments
from outlast_core.output.log import CheckpointId, Claim, Commit, Finish, RunLog
from outlast_core.output.manifest import MANIFEST_NAME, Manifest, rank_file_name
from outlast_core.output.retention import recent_returns, retained
from outlast_core.planning.layout import Layout


def upload_rank_file(path: Path, checkpoint_uri: str, rank: int) -> None:
    storage.upload(path, storage.join(checkpoint_uri, rank_file_name(rank)))


def manifest_of(pieces: Sequence[SnapshotPiece], layout: Layout) -> Manifest:
    ordered = sorted(pieces, key=lambda piece: piece.rank)
    return Manifest(
        step=ordered[0].step,
        total_tokens=ordered[0].total_tokens,
        layout=layout,
        tensors={name: info for piece in ordered for name, info in piece.tensors.items()},
        files=[piece.file for piece in ordered],
    )


class RunWriter:
    """Creating one claims the output. Any call may be repeated after StoreUnavailableError."""

    def __init__(self, log: RunLog, keep: int, keep_every: int | None = None) -> None:
        self.log = log
        self._keep, self._keep_every = keep, keep_every
        listed = segments(log.output)
        self.last_attempt = max((segment.attempt for segment in listed), default=0)
        for cut in log.cuts:
            if cut.epoch >= max((segment.epoch for segment in listed), default=0):
                cut.mark(log.output)
        log.append(Claim(epoch=log.epoch + 1, takes_notes=True))
        self.history = HistoryWriter(log.output, log.epoch)

    @property
    def kept_steps(self) -> KeptSteps:
        return KeptSteps(every=self._keep_every, named=list(self.log.job.training.decays()))

    def commit(
        self,
        checkpoint: CheckpointId,
        manifest: Manifest,
        damaged: Collection[CheckpointId] = (),
        upload_seconds: float | None = None,
    ) -> None:
        """Makes a checkpoint count. Every rank's file must be stored already."""
        output = self.log.output
        # First, so that a resumed run's history has no gap.
        self.history.flush()
        manifest_uri = storage.join(checkpoint.uri(output), MANIFEST_NAME)
        storage.write(manifest_uri, manifest.model_dump_json().encode())
        entry = partial(
            Commit,
            checkpoint=checkpoint,
            size=sum(file.size for file in manifest.files),
            upload_seconds=upload_seconds,
            pinned=checkpoint.step in KeptSteps(every=self._keep_every),
        )
        # Decided anew if a pin gets in first.
        done = self.log.append_decided(lambda: entry(retired=self._to_retire(checkpoint, damaged)))
        # What cannot be deleted now is listed, and so retired, again at the next commit.
        with contextlib.suppress(storage.StoreUnavailableError, FileNotFoundError):
            for old in done.retired:
                storage.remove(old.uri(output))

    def finish(self) -> None:
        """Records that `OUTPUT/model/` is whole, and clears what killed writers have left."""
        output = self.log.output
        self.history.flush()
        self.log.append(Finish())
        with contextlib.suppress(storage.StoreUnavailableError, FileNotFoundError):
            for stray in self._stored() - {*self.log.checkpoints, *self.log.set_aside}:
                if stray.epoch <= self.log.epoch:
                    storage.remove(stray.uri(output))
            for folder in "log", "logs", "history", "model", "checkpoints":
                storage.remove_drafts(storage.join(output, folder))

    def _stored(self) -> set[CheckpointId]:
        """Whole or not."""
        names = storage.names(storage.join(self.log.output, "checkpoints"))
        return set(filter(None, map(CheckpointId.parse, names)))

    def _to_retire(
        self, newest: CheckpointId, damaged: Collection[CheckpointId]
    ) -> list[CheckpointId]:
        times = self.log.checkpoints | {newest: time.time()}
        ages = {c: at - self.log.created_at for c, at in times.items() if c not in damaged}
        kept = retained(ages, self._keep, self.log.job.training.decays())
        kept |= self.log.pinned | self.log.set_aside.keys() | recent_returns(self.log, newest.step)
        # A later one is still being uploaded.
        return sorted(c for c in {*self._stored(), *times} if c < newest and c not in kept)
