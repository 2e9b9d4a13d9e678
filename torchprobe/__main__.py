from torchprobe.cli import main

main()
