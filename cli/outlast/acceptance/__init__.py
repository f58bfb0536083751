"""`outlast accept`: two short jobs on the user's cluster, and what they show."""
