"""What a job stores: its log, checkpoints and history."""
