"""Thin translations from each kind of training loop to step events."""

import torch  # noqa: F401  first, for the reason given in torchprobe/__init__.py
