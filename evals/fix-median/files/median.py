"""Prints the median of each line of numbers on standard input."""

import sys


def median(words):
    ordered = sorted(words)
    return float(ordered[len(ordered) // 2])


for line in sys.stdin:
    print(f"{median(line.split()):g}")
