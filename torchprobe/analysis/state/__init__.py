"""Judges whether a run is running, finished, crashed, killed or hung, and whom to blame."""
