"""A corpus file, the stages that end in tokens, and the build that runs them all."""
