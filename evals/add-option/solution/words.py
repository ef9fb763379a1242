"""Counts the words on standard input."""

import argparse
import re
import sys
from collections import Counter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--top", type=int, metavar="N", help="print only the N most frequent")
top = parser.parse_args().top
if top is not None and top < 0:
    parser.error("--top cannot be negative")

counts = Counter(re.findall(r"[a-z']+", sys.stdin.read().lower()))
rows = sorted(counts.items())
if top is not None:
    rows = sorted(rows, key=lambda row: -row[1])[:top]
for word, count in rows:
    print(word, count)
