# `cargo xtask e2e kubernetes [STEP…]`: a one-node cluster in a guest that has no network device.
set -eu
[ -e /etc/egresswall-e2e-guest ] || { echo "This runs only in the guest." >&2; exit 1; }
for part in helpers cluster steps; do source "$SOURCE/tests/kubernetes/$part.sh"; done

each=(before_install install first_packet two_policies services http_rules denials admission
    refusals live_edit engine_down api_outage upgrade deleted_policy)
[ $# != 0 ] || set -- start_internet start_control_plane \
    with_systemd "${each[@]}" uninstall with_cgroupfs "${each[@]}" uninstall

trap '[ $? = 0 ] || explain' EXIT
cd /srv
for step; do
    echo "== $step, at $SECONDS s"
    $step
done
echo "== passed, in $SECONDS s"
