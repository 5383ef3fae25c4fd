"""Taking turns, and reporting ratios."""

import os
import shutil
import statistics


def clear(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()


def alternate(rounds, *contenders):
    """Each contender's times, taking turns so that all meet the same noise."""
    return zip(*([contender() for contender in contenders] for _ in range(rounds)), strict=True)


def spread(times):
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def report(work, ours, rival, theirs, extra=""):
    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
    print(
        f"{work}: kconv {spread(ours)}, {rival} {spread(theirs)}: {ratio:.2f}x{extra}", flush=True
    )
