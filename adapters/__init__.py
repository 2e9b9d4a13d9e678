"""Thin translations from each kind of training loop to step events."""
