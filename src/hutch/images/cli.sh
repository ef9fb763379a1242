# Installs a CLI from npm, apart from the image's own packages.
# Arguments: the program's name, its package, and the package.json that pins it.
set -eu
program=$1 package=$2
mkdir -p /opt/hutch/cli
cd /opt/hutch/cli
printf '%s\n' "$3" >package.json

export PATH="/opt/hutch/bin:$PATH"
npm install --omit=dev --no-audit --no-fund --no-package-lock --no-update-notifier --cache /tmp/hutch-npm
rm -rf /tmp/hutch-npm
find node_modules -type f \( -name '*.map' -o -name '*.d.ts' -o -name '*.d.mts' -o -name '*.d.cts' \) -delete

# A script gets the Node that was checked, whichever comes first on the agent's PATH.
target=$(readlink -f "node_modules/.bin/$program")
[ -f "$target" ] || { echo "$package has no program named $program." >&2; exit 1; }
runner=
if head -c 100 "$target" | head -n 1 | grep -aq '^#!.*node'; then runner=/opt/hutch/bin/node; fi
printf '#!/bin/sh\nexec %s %s "$@"\n' "$runner" "$target" >"/opt/hutch/bin/$program"
chmod 755 "/opt/hutch/bin/$program"
