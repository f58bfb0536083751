"""One loss for each kind of job."""
