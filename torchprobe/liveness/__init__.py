"""Keeps a record of whether the job is alive and where it stands, for hangs, crashes and kills."""
