"""A job's objects other than pods."""

from outlast_api.launch import CONTROL_PORT, METRICS_PORT
from outlast_operator.identity import Identity, Json
from outlast_operator.pod_templates import TOKEN_KEY
from outlast_operator.settings import OperatorSettings


def shared_objects(identity: Identity, settings: OperatorSettings) -> list[Json]:
    """What must exist before any pod does."""
    return [_network_policy(identity, settings), _secret(identity), _service(identity)]


def _secret(identity: Identity) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": identity.child_metadata(identity.secret_name),
        "immutable": True,
        "stringData": {TOKEN_KEY: identity.token},
    }


def _service(identity: Identity) -> Json:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": identity.child_metadata(identity.service_name),
        "spec": {
            "clusterIP": "None",
            "selector": identity.labels("head"),
            # Agents must still find a head that is saving before it exits.
            "publishNotReadyAddresses": True,
            "ports": [
                {"name": "control", "port": CONTROL_PORT},
                {"name": "metrics", "port": METRICS_PORT},
            ],
        },
    }


def _network_policy(identity: Identity, settings: OperatorSettings) -> Json:
    own_pods = {"matchLabels": identity.labels()}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.namespace}},
        "podSelector": {"matchLabels": settings.labels},
    }
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": identity.child_metadata(identity.stem),
        "spec": {
            "podSelector": own_pods,
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": own_pods}]},
                {"from": [operator], "ports": [{"port": CONTROL_PORT}]},
                {"ports": [{"port": METRICS_PORT}]},
            ],
        },
    }
