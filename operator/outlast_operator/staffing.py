"""Which of its pods a job keeps, and which it lacks."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from outlast_api.job import Job, JobSpec, NodesSpec
from outlast_api.status import JobStatus, Ledger
from outlast_operator import gangs, shortage, turns
from outlast_operator.identity import Role
from outlast_operator.observation import ACTIVE, Cause, Claim, Observation, Pod, State

# Two long steps and a start, after which a pod is asked to leave even if it still trains.
SHRINK_PATIENCE = timedelta(minutes=3)
# By then idle workers have cost more than the steps since the last checkpoint.
HEADLESS_PATIENCE = timedelta(minutes=10)


class Vacancy(NamedTuple):
    role: Role
    in_gang: bool


@dataclass(frozen=True)
class Staff:
    ledger: Ledger
    head: Pod | None
    workers: list[Pod]
    vacancies: list[Vacancy]
    freed: Cause | None
    """Why the job is to have no workers for now."""
    claim: Claim | None
    placeholder: Pod | None

    @property
    def pods(self) -> list[Pod]:
        return [self.head, *self.workers] if self.head else self.workers


def may_have_workers(spec: JobSpec, status: JobStatus) -> bool:
    """CPU workers start beside the head, if it need not tell them the size of the model first."""
    sized = spec.model.is_new or status.parameters
    return bool(sized and (status.ledger.prepared or not spec.nodes.gpus_per_node))


def fewest_nodes(nodes: NodesSpec, ledger: Ledger) -> int:
    return min(max(nodes.min, ledger.nodes_needed), nodes.count)


def with_gang(status: JobStatus, seen: Observation, job: Job) -> Ledger:
    book, nodes = status.ledger, job.spec.nodes
    wanted = gangs.scheduler(job, book) and may_have_workers(job.spec, status)
    # Kueue would keep the quota of freed workers for as long as the head is in their gang.
    if not wanted or shortage.why_freed(book.shortage, nodes):
        return book.model_copy(update={"gang": None})
    gang = gangs.follow(status, seen, nodes.count, fewest_nodes(nodes, book))
    return book.model_copy(update={"gang": gang})


def choose(seen: Observation, status: JobStatus, spec: JobSpec) -> Staff:
    nodes, workers = spec.nodes, _best_first(seen, status.ledger, "worker")
    head = next(iter(_best_first(seen, status.ledger, "head")), None)
    turn = turns.follow(status, seen, nodes, fewest_nodes(nodes, status.ledger), workers)
    book = turn.ledger.model_copy(
        update={"shortage": shortage.follow(status, seen, nodes, workers)}
    )
    freed = turns.GAVE_WAY if book.gives_way_until else shortage.why_freed(book.shortage, nodes)
    staffed = may_have_workers(spec, status) and not (freed or _lacks_a_head(seen, status, head))
    wanted = nodes.count + nodes.spares if staffed else 0

    fixed, vacancies, placeholder = [], [], None
    if book.queue and (gang := book.gang):
        size = gang.size if wanted else 0
        fixed = gangs.members(workers, gang)[:size]
        workers = [pod for pod in workers if not pod.gang]
        # Kueue deletes a pod that comes while the one that it replaces is still there.
        places: dict[Role, int] = {"head": 1, "worker": size}
        for role, number in places.items():
            taken = len(gangs.members(seen.pods, gang, role))
            vacancies += [Vacancy(role, True)] * (number - taken)
        placeholder = gangs.placeholder(seen.pods, gang) if wanted else None
        wanted = 0 if gangs.is_back_in_queue(head, fixed, seen) else wanted - size
        if gangs.is_admitted(head):
            vacancies += [Vacancy("worker", False)] * (wanted - len(workers))
    else:
        vacancies += [] if head else [Vacancy("head", False)]
        vacancies += [Vacancy("worker", book.gang is not None)] * (wanted - len(workers))

    # The supervisor picks the nodes that stay. To pick for it might make it shrink twice.
    busy = [pod for pod in workers[wanted:] if _may_train(seen, pod)]
    since = (book.surplus_since or seen.now) if busy else None
    awaited = busy if since and seen.now < since + SHRINK_PATIENCE else []
    book = book.model_copy(update={"surplus_since": since})
    kept = fixed + workers[:wanted] + awaited
    return Staff(book, head, kept, vacancies, freed, turn.claim, placeholder)


def _lacks_a_head(seen: Observation, status: JobStatus, head: Pod | None) -> bool:
    """While saves are behind, the workers may hold many steps that are not stored."""
    if head is None or (status.holds("SavesBehind") and status.worker_pods):
        return False
    states = State.STUCK, State.UNSCHEDULABLE
    return any(head.has_been(state, HEADLESS_PATIENCE, seen.now) for state in states)


def _may_train(seen: Observation, pod: Pod) -> bool:
    """Between two attempts, any pod that the supervisor hears may be in the next."""
    report = seen.report
    if report is None:
        return False
    between = report.phase == "Running" and not report.nodes
    return pod.name in (report.connected if between else report.nodes)


def _best_first(seen: Observation, book: Ledger, role: Role) -> list[Pod]:
    """The active pods of a role, with those last that a smaller job should give up."""
    training = set(seen.report.nodes if seen.report else [])
    connected = set(seen.report.connected if seen.report else [])

    def rank(pod: Pod) -> tuple[int, ...]:
        unready = pod.state is not State.READY
        return pod.name not in training, pod.name not in connected, unready, pod.number

    alike = (pod for pod in seen.pods if (pod.role, pod.revision) == (role, book.revision))
    return sorted((pod for pod in alike if pod.state in ACTIVE), key=rank)
