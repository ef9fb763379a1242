"""Reads orders as CSV on standard input, and prints what each customer owes, in order of name."""

import sys

totals = {}
for line in sys.stdin.readlines()[1:]:
    customer, amount = line.split(",")
    totals[customer] = totals.get(customer, 0) + float(amount)

for customer, total in sorted(totals.items()):
    print(f"{customer}: {total:.2f}")
