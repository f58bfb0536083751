"""`outlast validate`."""

from outlast.options import JobFile, OnlyJob, Overrides
from outlast_api.jobfile import load_jobs


def validate(job_file: JobFile, overrides: Overrides = None, only: OnlyJob = None) -> None:
    """Check the fields of a file's jobs. Reads no data."""
    for link in load_jobs(job_file, overrides or (), only):
        parent = link.job.spec.model.from_job
        note = f"; it starts from {parent}, which is not in this file"
        print(
            f"{job_file}: {link.job.reference} is valid{note if parent and not link.parent else ''}"
        )
