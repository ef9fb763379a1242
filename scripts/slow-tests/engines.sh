#!/usr/bin/env bash
# Other engines and runtimes, and the means to make other base images.
set -euo pipefail

"$(dirname "$0")/../debian-packages.sh" docker.io runsc podman catatonit iproute2 mmdebstrap busybox-static
