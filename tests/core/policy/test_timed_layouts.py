"""The real planner under the real policy, on GPUs that are not as it assumed."""

from dataclasses import replace
from functools import partial

from outlast_core.planning.correction import Correction
from outlast_core.planning.devices import cpu_device, known_gpu
from outlast_core.planning.planner import plan_layout, plan_of
from outlast_core.planning.step_time import forward_seconds, step_seconds
from outlast_core.policy import actions as act
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.health import Pulse
from outlast_core.policy.job_state import JobState
from outlast_core.policy.past import Past
from outlast_core.policy.spikes import Step
from tests.api.jobs import spec_with

H100 = known_gpu("h100-80gb")
SPEC = spec_with("model.preset=deepseek-llm-7b", "nodes.gpusPerNode=8")
PLAN = partial(plan_layout, SPEC, SPEC.model.architecture(), 256)


class Job:
    def __init__(self, device=H100):
        sizes = {"steps": 10**6, "count": 4, "minimum": 1, "workers": 8, "max_interval": 1e9}
        self.job = JobState(**sizes, plan=PLAN, past=Past(epoch=1), now=0)
        self.policy, self.actions = Coordinator(self.job), []
        for name in "abcd":
            self.policy.node_connected(name, name)
            self.policy.node_ready(name, device)
        self.actions += self.policy.decide()

    def train(self, truth, steps=40):
        """Returns the attempt's plan, and its real step time."""
        running, policy = self.job.running, self.policy
        plan, layout = running.plan, running.plan.layout
        real = replace(plan.work, device=truth.applied_to(running.device))
        seconds, forward = step_seconds(real, layout), forward_seconds(real, layout)
        for _ in range(steps):
            step = running.watch.steps + 1
            # Pauses let the attempt settle without taking hundreds of steps.
            policy.set_time(self.job.now + seconds * (100 if step < 3 else 1))
            done = {"ticks": step, "work": step, "busy_seconds": step * forward}
            for rank in range(layout.world_size):
                running.watch.pulse(rank, Pulse(excused=False, waiting=False, **done))
            policy.step_done(running, Step(step, 3.0, 1.0))
            for name in self.job.roster.nodes:
                policy.silences.heard(name)
            self.actions += policy.decide()
        assert self.job.running is running
        return plan, seconds

    def restart(self):
        self.job.end_attempt()
        self.actions += self.policy.decide()

    @property
    def corrections(self):
        notes = (action for action in self.actions if isinstance(action, act.Announce))
        return [note.message for note in notes if note.reason == "StepsTimed"]


def test_a_slow_network_changes_the_layout_at_the_next_restart_and_it_stays():
    job, tcp = Job(), Correction(network=0.004)
    first, slow = job.train(tcp)
    job.restart()
    second, faster = job.train(tcp)
    assert faster < 0.9 * slow
    # So that the job still counts as slower than planned.
    assert second.step_seconds == plan_of(first.work, second.layout).step_seconds
    for _ in range(2):
        job.restart()
        assert job.train(tcp)[0].layout == second.layout
    [found] = job.corrections
    assert "GPUs at 100%" in found


def test_a_network_that_is_well_again_brings_the_first_layout_back():
    job = Job()
    first, _ = job.train(Correction(network=0.01))
    job.restart()
    assert job.train(Correction())[0].layout != first.layout
    job.restart()
    assert job.job.running.plan.layout == first.layout


def test_speeds_that_keep_changing_are_in_the_end_ignored():
    job = Job()
    for number in range(10):
        job.train(Correction(compute=(0.5, 1)[number % 2]), steps=22)
        job.restart()
    assert len(job.corrections) == 7


def test_mixed_nodes_are_planned_by_the_least_memory_of_either_kind():
    roster = Job().job.roster
    sizes = {"a": (80, 900), "b": (40, 500), "c": (80, 100), "d": (80, None)}
    for name, (own, host) in sizes.items():
        memory = {"memory_bytes": own, "host_memory_bytes": host}
        roster.nodes[name].device = H100.model_copy(update=memory)
    least = roster.smallest_device("abcd")
    assert (least.memory_bytes, least.host_memory_bytes) == (40, 100)


def test_gpus_that_are_only_slower_keep_their_layout():
    job = Job()
    first, _ = job.train(Correction(compute=0.6))
    job.restart()
    assert job.job.running.plan.layout == first.layout
    assert "network at 100%" in job.corrections[0]


def test_cpus_are_not_timed():
    job = Job(cpu_device(2**40))
    job.train(Correction(network=0.01))
    assert not job.corrections
