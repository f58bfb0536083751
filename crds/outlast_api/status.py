"""A job's `status`, which only the operator writes."""

from typing import Literal

from pydantic import AwareDatetime

from outlast_api.pod_spec import PodsSpec
from outlast_api.report import Phase, Quarantine, RecordCounts
from outlast_api.schema import Record

FINAL_PHASES = ("Succeeded", "Failed")


class Condition(Record):
    """One fact about the job, for `kubectl wait`."""

    type: str
    """DataReady, PodsReady, Running, SavesBehind, Suspended, Succeeded or Failed."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one CamelCase word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: AwareDatetime
    """When status last changed."""


class RollCall(Record):
    """Which running workers the supervisor hears."""

    session: str = ""
    """The supervisor."""
    heard: list[str] = []
    """Pods that it has heard at some time."""
    deadlines: dict[str, AwareDatetime] = {}
    """Pods that it does not hear now, and when each is replaced."""


class Shortage(Record):
    """A time with too few nodes to train."""

    rounds: int = 0
    """How often the workers have been freed."""
    holding_since: AwareDatetime | None = None
    """Since when this round has held nodes that the supervisor does not need."""
    retry_time: AwareDatetime | None = None
    """While the workers are freed, when to make them again at the latest."""
    placed: int = 0
    """The most workers that have had a Node in this round, or those that had one when freed."""
    usable_nodes: int = 0
    """Nodes that might have taken a worker then."""
    generation: int | None = None
    """The generation of the spec then."""


class Gang(Record):
    """Pods that are admitted all at once."""

    name: str
    """That of Kueue's Workload, or of the PodGroup."""
    size: int
    """Its workers."""
    count: int
    """nodes.count when it was formed."""


class Ledger(Record):
    """What the operator must remember about the job. Its fields may change in any release."""

    revision: str = ""
    """A digest of what the job's pods are made from."""
    defaults: PodsSpec = PodsSpec.model_construct()
    """The chart's defaults when this revision began."""
    edited_at_step: int | None = None
    """The job's step when its spec changed, until a head has taken the change up."""
    next_pod: int = 0
    """The number in the name of the next pod."""
    lost: list[str] = []
    """The latest pods that died or were on a node that was lost."""
    failures: int = 0
    """Rounds of pods that have exited by themselves since the last new checkpoint."""
    failures_from: int = 0
    """Pods numbered below this belong to a round that has been counted."""
    stalls: int = 0
    """Those of the rounds since the job last reached a new step."""
    failure_step: int = 0
    """The highest step at which a round has been counted."""
    reference_pairs: int = 0
    """The most pairs of DPO's reference that were stored. More count as a new checkpoint."""
    last_failure: str = ""
    """How the latest of those pods ended."""
    failure_machine: str | None = None
    """The Node that it was on."""
    avoided: list[Quarantine] = []
    """Nodes on which workers exit by themselves, as they do not on others."""
    retry_time: AwareDatetime | None = None
    """No pod is made before this time."""
    notice_session: str = ""
    """The supervisor whose notices last became events."""
    notice_number: int = 0
    """The last of those notices."""
    roll_call: RollCall = RollCall.model_construct()
    """Which running workers the supervisor hears."""
    shortage: Shortage | None = None
    """Set once the job has long had too few nodes, until it trains."""
    surplus_since: AwareDatetime | None = None
    """Since when the job has trained on more pods than it is to have."""
    prepared: bool = False
    """Whether a head has checked and tokenised the data."""
    nodes_needed: int = 0
    """The fewest nodes that the model fits on, if a head has found that to be above nodes.min."""
    queue: dict[str, str] = {}
    """The job's labels for Kueue when this revision began."""
    gang: Gang | None = None
    """The pods that are admitted all at once."""
    turns_given: int = 0
    """How often the job has freed its workers for another since it last trained."""
    gives_way_until: AwareDatetime | None = None
    """While it does so, when to make them again at the latest."""
    stop_asked: AwareDatetime | None = None
    """Since when the job is to save and stop."""
    stop_waits: bool = False
    """Whether that waits for a head that can store what the workers hold."""
    active_seconds: int = 0
    """For how long workers had Nodes before activeSince."""
    active_since: AwareDatetime | None = None
    """Since when they have had Nodes without a break."""
    retry: int = 0
    """The spec's retry when the job last ran."""


class JobStatus(Record):
    """What the job is doing."""

    phase: Phase = "Pending"
    """Pending until the job first trains; Recovering whenever it does not train after that,
    unless it is Suspended or has ended."""
    reason: str = ""
    """Why the job is in this phase, in one CamelCase word."""
    message: str = ""
    """Why the job is in this phase, in a sentence."""
    conditions: list[Condition] = []
    """Facts about the job, for `kubectl wait`."""
    observed_generation: int | None = None
    """The generation of the spec that this status describes."""
    start_time: AwareDatetime | None = None
    """When the job first trained."""
    completion_time: AwareDatetime | None = None
    """When the job succeeded or failed."""
    worker_pods: int = 0
    """Worker pods, spares included, that exist and are not on their way out."""
    selector: str = ""
    """The label selector of the worker pods."""
    nodes: int = 0
    """Nodes that train now."""
    dp: int | None = None
    """Data parallel replicas in the latest layout."""
    tp: int | None = None
    """Tensor parallel degree of the latest layout."""
    pp: int | None = None
    """Pipeline stages in the latest layout."""
    layout: str | None = None
    """The latest layout in one word, such as dp16-tp8-pp4."""
    transport: str | None = None
    """What the collectives between nodes go through, such as NCCL/IB, NCCL/Socket or gloo."""
    attempt: int = 0
    """Rises each time that training starts on a set of nodes."""
    step: int = 0
    """The latest finished step."""
    steps: int | None = None
    """Steps in the whole run."""
    loss: float | None = None
    """The training loss of the latest step."""
    validation_loss: float | None = None
    """The latest loss on the validation data."""
    reward_margin: float | None = None
    """For a DPOJob, the latest step's mean reward of a chosen reply less that of the rejected."""
    reward_accuracy: float | None = None
    """For a DPOJob, the share of the latest step's pairs whose chosen reply has the higher
    reward."""
    records: RecordCounts | None = None
    """For an SFTJob or a DPOJob, what became of the records in its data."""
    parameters: int | None = None
    """The size of the model."""
    parent_output: str | None = None
    """The output of the job that model.fromJob names, once that job has succeeded."""
    tokens_per_second: float | None = None
    """The speed of training."""
    time_left: str | None = None
    """How much longer training takes at that speed, such as 3d4h."""
    checkpoint_step: int | None = None
    """The step of the newest checkpoint in the output."""
    quarantined: list[Quarantine] = []
    """Nodes that the job's workers keep off."""
    ledger: Ledger = Ledger.model_construct()
    """What the operator must remember about the job. Its fields may change in any release."""

    def holds(self, condition: str) -> bool:
        return any((each.type, each.status) == (condition, "True") for each in self.conditions)
