#!/usr/bin/env bash
# Installs the Debian packages named, unless they are there.
set -euo pipefail

dpkg --status "$@" >/dev/null 2>&1 && exit
# Install scripts run side by side, and apt fails where it finds another at work.
[ -n "${HOLDS_APT:-}" ] || HOLDS_APT=1 exec flock --close "$0" bash "$0" "$@"
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
