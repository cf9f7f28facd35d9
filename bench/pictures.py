"""Run the examples that open the README, and save the picture that each one draws."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

from .harness import ROOT

# A block of code, and then its picture.
EXAMPLE = re.compile(r"```python\n([^`]*)```\s+!\[[^]]*\]\(docs/pictures/([-\w.]+)\)")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "pictures", help="folder for them")
    out, names = parser.parse_args(argv).out, {}
    with plt.rc_context({"figure.figsize": (6, 2.4), "font.size": 9}):
        for code, picture in EXAMPLE.findall((ROOT / "README.md").read_text(encoding="utf-8")):
            exec(code, names)
            plt.savefig(out / picture, dpi=100)
            plt.close()


if __name__ == "__main__":
    main()
