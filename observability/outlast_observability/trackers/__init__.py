"""TensorBoard and Weights & Biases. Both follow the stored history, which is their queue."""
