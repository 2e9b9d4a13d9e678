"""Nsight Systems windows, and the reports that they leave."""
