"""`python -m outlast_operator`"""

import os

import kopf

import outlast_operator.handlers  # noqa: F401 - registers them
from outlast_operator.logs import configure_logs
from outlast_operator.settings import SETTINGS_VARIABLE, OperatorSettings

HEALTH_ENDPOINT = "http://0.0.0.0:8080/healthz"


def main() -> None:
    settings = OperatorSettings.model_validate_json(os.environ[SETTINGS_VARIABLE])
    configure_logs()
    kopf.run(
        clusterwide=not settings.watched_namespaces,
        namespaces=settings.watched_namespaces,
        standalone=True,
        liveness_endpoint=HEALTH_ENDPOINT,
        memo=kopf.Memo(settings=settings),
    )


if __name__ == "__main__":
    main()
