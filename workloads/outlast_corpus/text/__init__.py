"""Words of many documents at once, as arrays."""
