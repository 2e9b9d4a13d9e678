"""Findings in; text, JSON and HTML out."""
