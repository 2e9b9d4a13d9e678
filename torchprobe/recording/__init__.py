"""Spans, steps and their tape, and the calling of listeners."""
