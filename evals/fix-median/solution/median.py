"""Prints the median of each line of numbers on standard input."""

import sys


def median(words):
    ordered = sorted(map(float, words))
    middle = len(ordered) // 2
    return (ordered[middle] + ordered[~middle]) / 2


for line in sys.stdin:
    print(f"{median(line.split()):g}")
