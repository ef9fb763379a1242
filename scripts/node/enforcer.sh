#!/usr/bin/env bash
# A CNI plugin that stands in for a NetworkPolicy enforcer, as neither Debian nor conda-forge has one.
# It knows only hutch's policy, and cuts off the Pods that it selects: at once in the namespace `enforced`,
# after three seconds in `late`, and never in any other.
set -euo pipefail

case $CNI_COMMAND in
  VERSION) echo '{"cniVersion": "0.4.0", "supportedVersions": ["0.4.0"]}' && exit ;;
  ADD) ;;
  *) exit ;;
esac
{ read -r api token authority address && read -r result; } < <(
  jq -rc '"\(.api) \(.token) \(.authority) \(.prevResult.ips[0].address | split("/")[0])", .prevResult'
)
[[ $CNI_ARGS =~ K8S_POD_NAMESPACE=([^;]*) ]] && namespace=${BASH_REMATCH[1]}
[[ $CNI_ARGS =~ K8S_POD_NAME=([^;]*) ]] && pod=${BASH_REMATCH[1]}

cut_off() {
  printf "%s\n" "*filter" "-A "{"INPUT -s","FORWARD -s","FORWARD -d"}" $address -j DROP" COMMIT |
    iptables-restore --wait --noflush
}

found=$(curl --fail --silent --cacert "$authority" --header "Authorization: Bearer $token" \
  "$api/api/v1/namespaces/$namespace/pods/$pod")
if [[ $found =~ \"hutch.network\":\ *\"none\" ]]; then
  case $namespace in
    enforced) cut_off ;;
    late) (sleep 3 && cut_off) </dev/null &>/dev/null & ;;
  esac
fi
echo "$result"
