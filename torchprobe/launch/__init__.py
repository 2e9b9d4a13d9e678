"""`torchprobe run`: starts nsys where it is needed, and runs the script."""
