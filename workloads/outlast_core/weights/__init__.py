"""The weights that a job starts from: where they are, and what model they belong to."""
