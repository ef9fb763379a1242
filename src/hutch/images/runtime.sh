# Gives an image what the bridge and the CLI run on, leaving the image's own programs first on the PATH.
# Arguments: the oldest Node that will do.
set -eu
node_wanted=$1
mkdir -p /opt/hutch/bin

refuse() { echo "$1" >&2; exit 1; }
command -v bash >/dev/null || refuse "The image has no bash."
command -v tar >/dev/null || refuse "The image has no tar."

python=$(python3 -c 'import asyncio, ctypes, sys; assert sys.version_info >= (3, 9); print(sys.executable)') ||
  refuse "The image has no Python 3.9 or later."
ln -sf "$(readlink -f "$python")" /opt/hutch/bin/hutch-bridge

node=$(node -p process.execPath) || refuse "The image has no Node $node_wanted or later."
ln -sf "$node" /opt/hutch/bin/node
