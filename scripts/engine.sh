#!/usr/bin/env bash
# Make sure that a Docker engine answers. As root on Debian, install and start one if need be.
set -euo pipefail

answers() { docker info >/dev/null 2>&1; }
answers && exit 0

if [ "$(id -u)" != 0 ] || [ ! -f /etc/debian_version ]; then
  echo "No Docker engine answers. Install Docker Desktop or Docker Engine, start it, and try again." >&2
  exit 1
fi

if ! command -v dockerd >/dev/null; then
  echo "No Docker engine is installed: installing Debian's (docker.io)." >&2
  "$(dirname "$0")/debian-packages.sh" docker.io iptables
fi

echo "No Docker engine is running: starting one, logging to /var/log/dockerd.log." >&2
if [ -d /run/systemd/system ]; then
  systemctl start docker
else
  # A process id left by a dead engine may belong to another program by now.
  pgrep -x dockerd >/dev/null || rm -f /var/run/docker.pid /var/run/docker/containerd/containerd.pid
  setsid -f dockerd </dev/null >>/var/log/dockerd.log 2>&1
fi

for _ in $(seq 300); do
  answers && exit 0
  sleep 0.2
done
echo "The engine did not answer within a minute. The end of its log:" >&2
tail -n 20 /var/log/dockerd.log >&2
exit 1
