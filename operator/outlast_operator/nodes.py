"""What the operator needs to know of a Kubernetes Node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from outlast_operator.identity import Json

GPU = "nvidia.com/gpu"
UNREACHABLE = "node.kubernetes.io/unreachable"

# Not a cordon or a rebalance recommendation, after which the node may well stay.
TERMINATION_TAINTS = {
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "aws-node-termination-handler/scheduled-maintenance",
    "cloud.google.com/impending-node-termination",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
}


@dataclass(frozen=True)
class Node:
    lost: bool = False
    """It does not answer. One that says it is not ready is still there, and is drained in time."""
    takes_pods: bool = True
    gpus: int = 0
    notices: tuple[Json, ...] = ()
    """Its taints that say that it is about to go."""
    place: tuple[str, ...] = ()
    """Its value of each topology label. Empty if it has none of them."""

    @classmethod
    def of(cls, node: Json, topology_labels: Sequence[str] = ()) -> Self:
        labels = node.get("metadata", {}).get("labels", {})
        place = tuple(labels.get(name, "") for name in topology_labels)
        spec, status = node.get("spec", {}), node.get("status", {})
        conditions = {each["type"]: each["status"] for each in status.get("conditions", [])}
        notices = tuple(
            taint
            for taint in spec.get("taints", [])
            if taint["key"] in TERMINATION_TAINTS and taint["effect"] != "PreferNoSchedule"
        )
        closed = spec.get("unschedulable") or notices
        # This follows the condition by a moment, in which a replacement would land here again.
        fenced = any(taint["key"] == UNREACHABLE for taint in spec.get("taints", []))
        return cls(
            lost=conditions.get("Ready") == "Unknown" and fenced,
            takes_pods=conditions.get("Ready") == "True" and not closed,
            gpus=int(status.get("allocatable", {}).get(GPU, 0)),
            notices=notices,
            place=place if any(place) else (),
        )

    def notice_for(self, pod: Json) -> str | None:
        """A pod that tolerates the taint stays, or its replacement might land here again."""
        tolerations = pod["spec"].get("tolerations", [])
        heeded = (
            taint["key"]
            for taint in self.notices
            if not any(_tolerates(toleration, taint) for toleration in tolerations)
        )
        return next(heeded, None)


def _tolerates(toleration: Json, taint: Json) -> bool:
    exact = ["key", "effect"]
    if any(toleration.get(part) and toleration[part] != taint[part] for part in exact):
        return False
    return toleration.get("operator") == "Exists" or toleration.get("value") == taint.get("value")
