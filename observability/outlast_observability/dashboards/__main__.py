"""Writes observability/dashboards/*.json."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from outlast_observability.dashboards import cluster, reliability, training

FOLDER = Path(__file__).parents[2] / "dashboards"


def files() -> dict[str, str]:
    """Each file's text, by its name."""
    boards = training.dashboard(), reliability.dashboard(), cluster.dashboard()
    return {
        f"{board.uid}.json": json.dumps(board, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
        for board in boards
    }


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
