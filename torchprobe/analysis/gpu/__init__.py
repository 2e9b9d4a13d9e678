"""Reads Nsight Systems captures and Kineto traces into one model, and accounts for the GPU's time."""
