"""The faults of a chaos run. Each strikes at a chosen moment, and returns once training goes on."""

import signal
import time
from dataclasses import dataclass
from itertools import pairwise

from tests.runtime.local_run import alive, send


def victims(run, target, trapped):
    """The processes that make up `target`, around the one that sprang a trap."""
    node = trapped["node"]
    match target:
        case "rank":
            return [process for process in run.node(node) if process.pid == trapped["pid"]]
        case "every rank":
            return [rank for member in run.members for rank in run.ranks(member)]
        case "fork server":
            return [victims(run, "rank", trapped)[0].parent()]
        case "agent":
            return run.node(node)[:1]
        case "node":
            return run.node(node)
        case "pair":
            # Half way round the list is a node that shares copies with this one.
            members = run.members
            return run.node(node) + run.node(members[members.index(node) - len(members) // 2])
        case "head":
            return run.head()
        case "everything":
            return run.family()
    raise ValueError(target)


@dataclass(frozen=True)
class Signal:
    """`how` is one of these:

    kill; blink: freeze, and thaw so soon that it need not be noticed;
    freeze, then thaw; freeze, then kill: both once training has gone on without it.
    """

    how: str
    target: str
    moment: str

    def inflict(self, run, random):
        self.arm(run, random)
        run.allow_steps(2)
        self.see_through(run, random)

    def arm(self, run, random, **conditions):
        run.board.arm(self.moment, place=random.randrange(12), **conditions)

    def strike(self, run):
        """Returns the victims, and the time after which the attempt that goes on is formed."""
        trapped = run.sprung(self.moment)
        processes, now = victims(run, self.target, trapped), time.time()
        assert any(map(alive, processes))
        # A node that only holds copies may be the one to upload them.
        needed = trapped["node"] in [*run.members, None] and self.how != "blink"
        send(processes, signal.SIGKILL if self.how == "kill" else signal.SIGSTOP)
        run.board.release(self.moment)
        return processes, now if needed else 0.0

    def see_through(self, run, random):
        processes, since = self.strike(run)
        if self.how == "blink":
            run.outlive(random.uniform(3, 5) if self.target in ("head", "everything") else 0.5)
            send(processes, signal.SIGCONT)
        run.advance(formed_after=since)
        if self.how.startswith("freeze"):
            if self.moment == "upload":
                step = run.highest_step
                run.wait_for(lambda: run.stored_step() >= step, "a commit by the next attempt")
            send(processes, signal.SIGCONT if self.how.endswith("thaw") else signal.SIGKILL)
            run.advance()


@dataclass(frozen=True)
class InRecovery:
    """A rank is killed, and `second` strikes the attempt that is to take over."""

    second: Signal

    def inflict(self, run, random):
        first = Signal("kill", "rank", "update")
        first.arm(run, random)
        run.allow_steps(2)
        run.sprung(first.moment)
        self.second.arm(run, random)
        first.strike(run)
        self.second.see_through(run, random)


@dataclass(frozen=True)
class Glitch:
    """Something goes wrong inside one rank, once, and the run must give this `notice`."""

    effect: str
    moment: str
    notice: str = "WrongResult"

    def inflict(self, run, random):
        earlier = len(run.notices(self.notice))
        run.board.arm(self.moment, self.effect, place=random.randrange(12))
        run.allow_steps(2)
        trapped = run.sprung(self.moment)
        run.wait_for_notice(self.notice, after=earlier)
        run.advance(formed_after=trapped["time"])


@dataclass(frozen=True)
class InRollback:
    """Weights are damaged, and `second` strikes the replay that follows the loss spike."""

    second: Signal

    def inflict(self, run, random):
        earlier = len(run.notices("RolledBack"))
        run.board.arm("update", "damage", place=random.randrange(12))
        run.allow_steps(10)
        run.wait_for_notice("RolledBack", after=earlier)
        run.board.set(crawl_after=0)
        self.second.arm(run, random)
        self.second.see_through(run, random)
        run.advance(20)


def strike_the_end(run, random, faults):
    """Lets the job run out, through faults in its last step, its last save and its export."""
    faults[0].arm(run, random, from_step=run.steps)
    run.board.set(crawl_after=run.steps)
    for fault, following in pairwise(faults):
        run.sprung(fault.moment)
        # The other ranks of this attempt go on for a moment, and must not spring the next trap.
        from_step = 0 if following.moment == "export" else run.steps
        following.arm(run, random, from_step=from_step, formed_after=time.time())
        fault.strike(run)
    faults[-1].strike(run)
