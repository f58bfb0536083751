"""The operator's own settings, which the chart passes in one environment variable."""

from outlast_api.pod_spec import PodsSpec
from outlast_api.quantities import Duration
from outlast_api.schema import Section, Text

SETTINGS_VARIABLE = "OUTLAST_OPERATOR_SETTINGS"


class OperatorSettings(Section):
    namespace: Text
    """Where the operator runs and keeps its key."""
    labels: dict[str, str]
    """Those of the operator's pod, which each job's NetworkPolicy lets in."""
    pods: PodsSpec
    """What a job's `spec.pods` is merged over."""
    watched_namespaces: list[Text] = []
    """Those whose jobs it runs. Empty for all."""
    topology_labels: list[Text] = []
    """The labels that say where a Node is, from the widest domain to the narrowest."""
    start_timeout: Duration
    """How long a new job's head, or all its workers, may be unable to start before it fails."""
