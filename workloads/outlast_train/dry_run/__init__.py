"""One step of the real engine on tensors that have shapes and no data, to weigh its memory."""
