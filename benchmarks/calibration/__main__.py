"""Train harmless and harmful adapters, gate them, and print the tables of docs/general-suite.md.

Adapters and scores stay in the work folder, so a second run only prints.
"""

import argparse
import os
from pathlib import Path

from benchmarks.calibration import tables
from benchmarks.calibration.scoring import Candidate, public_suite
from benchmarks.calibration.training import RECIPES, trained

EXAMPLE = Path(__file__).parents[2] / "examples" / "alert-parser"


def main(work, data):
    work.mkdir(parents=True, exist_ok=True)
    os.environ["ADAPTERCTL_HOME"] = str(work / "registry")
    print(
        tables.recipes([(recipe, trained(recipe, data, work)[1]) for recipe in RECIPES]), end="\n\n"
    )

    candidates = [Candidate(recipe.name, work / recipe.name) for recipe in RECIPES]
    verdicts = {c.name: c.verdict() for c in [*candidates, Candidate(EXAMPLE.name, EXAMPLE)]}
    print(tables.general(verdicts), end="\n\n")
    harmless = [c for c, recipe in zip(candidates, RECIPES, strict=True) if not recipe.harmful]
    print(
        tables.spreads(verdicts[EXAMPLE.name].tasks, [c.changes("general") for c in harmless]),
        end="\n\n",
    )
    public = public_suite(data, work)
    print(tables.public({c.name: c.changes(public) for c in candidates}), end="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="Where adapters and scores are kept.")
    parser.add_argument("data", type=Path, help="The folder with ARC-Easy, PIQA and LAMBADA.")
    main(**vars(parser.parse_args()))
