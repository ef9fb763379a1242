"""Reads orders as CSV on standard input, and prints what each customer owes, in order of name."""

import csv
import sys
from decimal import Decimal

totals = {}
for order in csv.DictReader(sys.stdin):
    amount = Decimal(order["amount"].replace(",", ""))
    totals[order["customer"]] = totals.get(order["customer"], 0) + amount

for customer, total in sorted(totals.items()):
    print(f"{customer}: {total:.2f}")
