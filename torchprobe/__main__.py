import os
import sys

if not sys.flags.safe_path:
    # `python -m` puts the working directory first, where a user's `csv.py` would stand in for the one that we import.
    sys.path[0] = os.path.dirname(sys.executable)

from torchprobe.cli import main

main()
