"""`outlast validate`."""

from outlast.options import JobFile, Overrides
from outlast_api.jobfile import load_job


def validate(job_file: JobFile, overrides: Overrides = None) -> None:
    """Check a job's fields. Reads no data."""
    job = load_job(job_file, overrides or ())
    print(f"{job_file}: {job.kind} {job.metadata.name} is valid")
