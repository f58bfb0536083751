"""The files of each source in a spec."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from outlast_api.data_spec import Source
from outlast_api.job import JobSpec
from outlast_core.data import files
from outlast_core.data.listing import Listing, list_source
from outlast_core.planning.source_keys import Named, named

Progress = Callable[[str], None]


class Listed(NamedTuple):
    path: str
    """Its place in the spec, such as `spec.data.sources[0]`."""
    source: Source
    listing: Listing


def list_sources(
    spec: JobSpec, progress: Progress, wanted: Iterable[Named] | None = None
) -> list[Listed]:
    """By default `data.sources`, and then those for validation."""
    if wanted is None:
        wanted = [
            *named("spec.data.sources", spec.data.sources).values(),
            *named("spec.data.validation", spec.data.validation).values(),
        ]
    listed = []
    for path, source in wanted:
        with files.first_reading(f"{path}.uri"):
            listing = list_source(source.uri, spec.output, spec.objective != "pretrain")
        if skipped := listing.skipped:
            more = f" and {len(skipped) - 3:,} more" if len(skipped) > 3 else ""
            progress(f"Not data, so left out: {', '.join(skipped[:3])}{more}")
        listed.append(Listed(path, source, listing))
    return listed
