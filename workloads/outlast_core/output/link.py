"""What a job's ranks have measured of the link between their nodes, if they were asked to."""

from outlast_api.launch import variable
from outlast_api.schema import Record
from outlast_core import storage
from outlast_core.planning.devices import Device

MEASURE_LINK = variable("measure_link")
"""The variable that asks a worker's ranks for it."""
_FILE = "link.json"


class LinkSpeed(Record):
    bytes_per_second: float
    """An all-gather's bus bandwidth: what a ring sends into and out of each node."""
    device: Device
    first_node: str
    """The one that has rank 0."""


def write_link_speed(output: str, speed: LinkSpeed) -> None:
    storage.write(storage.join(output, _FILE), speed.model_dump_json().encode())


def read_link_speed(output: str) -> LinkSpeed | None:
    try:
        return LinkSpeed.model_validate_json(storage.read(storage.join(output, _FILE)))
    except FileNotFoundError:
        return None
