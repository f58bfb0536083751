"""The job resources: their spec, status and presets. Imports nothing else of Outlast."""
