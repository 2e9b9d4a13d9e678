"""Reads the dumps of torch's flight recorder, and finds the ranks that keep the others waiting."""
