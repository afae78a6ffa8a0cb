#!/bin/sh
set -eu
is_root() { [ "$(id -u "${1%%:*}" 2> /dev/null || echo "${1%%:*}")" = 0 ]; }
if is_root "${_REMOTE_USER:-root}" || ! is_root "${_CONTAINER_USER:-root}"; then
    echo "egresswall: root sets up the firewall, and could remove it." \
        "Set containerUser to root, and remoteUser to another user" >&2
    exit 1
fi
apt-get update
apt-get install --yes --no-install-recommends ./egresswall_*.deb
install -D -m 644 policy.toml /etc/egresswall/agent.toml
install -D -m 755 -t /usr/local/share/egresswall start wait

# Tools start the user's shell as soon as the container is up, and it runs files that the agent can write.
for file in /etc/profile /etc/bash.bashrc /etc/zsh/zshenv; do
    [ ! -e "$file" ] || sed -i '1i /usr/local/share/egresswall/wait 2> /dev/null || true' "$file"
done
