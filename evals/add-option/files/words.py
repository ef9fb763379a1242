"""Counts the words on standard input."""

import argparse
import re
import sys
from collections import Counter

parser = argparse.ArgumentParser(description=__doc__)
parser.parse_args()

counts = Counter(re.findall(r"[a-z']+", sys.stdin.read().lower()))
for word, count in sorted(counts.items()):
    print(word, count)
