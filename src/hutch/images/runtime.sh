# Gives an image what the bridge and the CLI run on, leaving the image's own programs first on the PATH.
# Arguments: the oldest Node that will do.
set -eu
node_wanted=$1
bin=/opt/hutch/bin
scratch=/tmp/hutch-runtime
mkdir -p $bin $scratch

refuse() { echo "$*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }
wrap() { printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$bin/$1" && chmod 755 "$bin/$1"; }
apt() { apt-get -qq -y --no-install-recommends -o Acquire::Retries=3 -o Acquire::Languages=none "$@"; }
would_install() { apt --simulate install "$@" | sed -n 's/^Inst \([^ ]*\) .*/\1/p'; }

usable_python() {
  "$1" -I -c 'import asyncio, ctypes, os, sys
sys.exit(1) if sys.version_info < (3, 9) else print(os.path.realpath(sys.executable))' 2>/dev/null
}

usable_node() {
  has npm && version=$(node -p process.versions.node 2>/dev/null) &&
    printf '%s\n' "$node_wanted" "$version" | sort -C -V && node -p process.execPath
}

# Unpacks the distribution's Python packages in a folder. Only the C libraries that they need are installed.
unpack_python() (
  folder=$1
  shift
  apt install $(would_install "$@" | grep -v python)
  mkdir -p "$folder" $scratch/debs && cd $scratch/debs
  apt -o APT::Sandbox::User=root download $(would_install -o Dir::State::status=/dev/null "$@" | grep python)
  for package in *.deb; do dpkg-deb --extract "$package" "$folder" && rm "$package"; done
)

# conda-forge's build, through rattler, the conda project's installer, which checks each package's digest.
fetch_node() {
  unpack_python $scratch/python python3 python3-pip
  set -- env -u PYTHONHOME PYTHONPATH=$scratch/rattler:$scratch/python/usr/lib/python3/dist-packages \
    XDG_CACHE_HOME=$scratch/cache PIP_ROOT_USER_ACTION=ignore $scratch/python/usr/bin/python3
  "$@" -m pip install --quiet --disable-pip-version-check --only-binary :all: --target $scratch/rattler \
    'py-rattler>=0.14,<0.23'
  "$@" -c 'import asyncio, os, rattler
async def fetch():
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["nodejs 24.*"], virtual_packages=machine)
    await rattler.install(packages, "/opt/hutch/node", show_progress=False)
    os._exit(0)  # its threads can crash an interpreter that is shutting down
asyncio.run(fetch())'
  rm -rf /opt/hutch/node/include /opt/hutch/node/share /opt/hutch/node/lib/*.a
  mkdir -p /opt/hutch/node/etc && echo prefix=/usr/local >/opt/hutch/node/etc/npmrc
  for program in npm npx; do wrap $program "/opt/hutch/node/bin/node /opt/hutch/node/bin/$program"; done
}

lacks=
getconf GNU_LIBC_VERSION >/dev/null 2>&1 || lacks=", glibc (musl, as in Alpine, will not do)"
for program in bash tar; do has $program || lacks="$lacks, $program"; done

python=$(usable_python python3 || usable_python /usr/bin/python3) || python=
node=$(usable_node) || node=
if ! has apt-get; then
  [ -n "$python" ] || lacks="$lacks, Python 3.9 or later"
  [ -n "$node" ] || lacks="$lacks, Node $node_wanted or later with npm"
  has git || lacks="$lacks, git"
fi
[ -z "$lacks" ] || refuse "The image lacks${lacks#,}. Use a Debian or Ubuntu image, or one with all of these."

tools=
has git || tools="$tools git"
has rg || tools="$tools ripgrep"
has ps || tools="$tools procps"
[ -s /etc/ssl/certs/ca-certificates.crt ] || tools="$tools ca-certificates"
if [ "$(command -v python3)" -ef /usr/bin/python3 ] && ! has pip; then
  tools="$tools python3-pip python3-venv"
fi

if has apt-get && { [ -n "$tools" ] || [ -z "$python" ] || [ -z "$node" ]; }; then
  # One unreachable source must not stop an install from the others.
  apt update || true
  if [ -n "$tools" ]; then
    echo "Adding$tools."
    apt -o Dpkg::Options::=--force-unsafe-io install $tools >$scratch/apt.log ||
      refuse "$(tail -n 10 $scratch/apt.log)
The image lacks$tools, which its apt-get could not install."
  fi
  if [ -z "$python" ]; then
    echo "The image has no Python 3.9 or later: adding a private one."
    unpack_python /opt/hutch/python python3
    python=$(usable_python /opt/hutch/python/usr/bin/python3) ||
      refuse "Neither the image nor its distribution has Python 3.9. Use Debian 11, Ubuntu 22.04 or later."
  fi
  if [ -z "$node" ]; then
    echo "The image has no Node $node_wanted or later with npm: adding a private one from conda-forge."
    fetch_node
    node=/opt/hutch/node/bin/node
  fi
  apt clean
  find /var/lib/apt/lists -type f -delete
fi
rm -rf $scratch
ln -sf "$python" $bin/hutch-bridge
ln -sf "$node" $bin/node
if has python3 && ! has python; then wrap python python3; fi

# A sandbox is thrown away, so its system Python needs no guarding from pip.
if [ ! -e /etc/xdg/pip/pip.conf ]; then
  mkdir -p /etc/xdg/pip
  printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >/etc/xdg/pip/pip.conf
fi
