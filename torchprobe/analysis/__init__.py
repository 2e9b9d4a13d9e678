"""Files in, findings out. Nothing here imports torch."""
