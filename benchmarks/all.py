"""Prints the whole table: python benchmarks/all.py [NAME[:ARGUMENT] ...]"""

import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from harness import HEADER

HERE = Path(__file__).resolve().parent
NAMES = ("spans", "steps", "stats", "memory", "reports", "lines", "traces", "captures", "startup", "status", "wide")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, torch {version('torch')}\n")
print(HEADER, flush=True)
failed = False
for name in sys.argv[1:] or NAMES:
    script, *arguments = name.split(":")
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, HERE / f"{script}.py", *arguments], cwd=scratch, env=environment, stderr=subprocess.PIPE
        )
    if done.returncode:
        failed = True
        sys.stderr.write(f"{name} failed:\n{done.stderr.decode()[-3000:]}")
sys.exit(failed)
