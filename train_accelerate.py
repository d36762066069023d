"""Train an MMDiT: `accelerate launch train_accelerate.py --help`."""

import sys

from mmdit_diffusers.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
