"""The run directory's format, for its writer and its readers. Nothing here imports torch."""
