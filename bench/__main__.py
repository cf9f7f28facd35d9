"""Print the whole speed table for the device at hand: Gram matrices, fits beside their peers, and scale."""

import subprocess
import sys

from .harness import arguments

if __name__ == "__main__":
    out = arguments(__doc__).parse_args().out
    # One process each, so that none holds the device's memory while another runs.
    codes = [
        subprocess.call([sys.executable, "-m", f"bench.{name}", "--out", out])
        for name in ("gram", "fits", "observed", "folds", "scale")
    ]
    sys.exit(any(codes))
