"""What the launcher adds to a whole process that trains for a few steps, and how soon the command line answers."""

import sys
from pathlib import Path

from harness import TRACEML, print_row, seconds_of_command

Path("short.py").write_text("""
import torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.ones(20, 8)):
    model(batch).sum().backward()
    optimizer.step()
""")
TORCHPROBE = (sys.executable, "-m", "torchprobe")
ours, theirs = [], []
for _ in range(9):
    bare = seconds_of_command(sys.executable, "short.py")
    ours.append(seconds_of_command(*TORCHPROBE, "run", "short.py") - bare)
    theirs.append(seconds_of_command(TRACEML, "run", "short.py") - bare)
print_row("start-up and exit added by `torchprobe run`", ours, "traceml-ai", theirs, times=20)

helps = [[seconds_of_command(*command, "--help") for command in (TORCHPROBE, [TRACEML])] for _ in range(9)]
ours, theirs = map(list, zip(*helps, strict=True))
print_row("`torchprobe --help`", ours, "traceml-ai", theirs)
