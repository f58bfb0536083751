"""What a job means and stores. Loads neither torch nor Ray."""
