"""Sends metrics and finished files to loggers and URLs."""
