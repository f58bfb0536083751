"""What the stages of `outlast corpus` share: inputs, workers, resuming and outputs."""
