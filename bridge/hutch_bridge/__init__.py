"""The program that runs inside a sandbox. Python 3.9 or later, standard library only."""
