#!/bin/bash
# Usage: archive.sh FROM TO
# Moves the .log files that are directly in FROM into TO, which it makes if need be.
set -e
mkdir -p $2
for log in $(ls $1/*.log); do
  mv $log $2
done
