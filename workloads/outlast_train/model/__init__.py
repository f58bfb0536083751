"""The decoder as plain one-device PyTorch, and its Hugging Face form."""
