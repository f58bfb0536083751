"""What to do next, decided from events and time with no I/O."""
