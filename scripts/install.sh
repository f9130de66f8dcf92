#!/bin/sh
# Usage: [DESTDIR=...] [GPU=...] [PYTHON=...] [WHEELS=...] install.sh install|uninstall system|user
# Installing again upgrades. Neither that nor uninstalling touches configuration, models or state.
set -eu
umask 022
cd "$(dirname "$0")/.."
action=$1 kind=$2 root=${DESTDIR:-}

if [ "$kind" = system ]; then
    venv=/opt/sdcpd launcher=/usr/local/bin/sdcpd config=/etc/sdcpd/sdcpd.toml
    unit=/usr/local/lib/systemd/system/sdcpd.service source=systemd/sdcpd.service
    python=${PYTHON:-/usr/bin/python3} manager=--system gpu_source=systemd/gpu.conf
    if [ -z "$root" ] && [ "$(id -u)" != 0 ]; then
        echo "This needs root: sudo make $action. For this user alone: make $action-user." >&2
        exit 1
    fi
else
    venv=$HOME/.local/lib/sdcpd launcher=$HOME/.local/bin/sdcpd
    config=${XDG_CONFIG_HOME:-$HOME/.config}/sdcpd/sdcpd.toml
    unit=${XDG_CONFIG_HOME:-$HOME/.config}/systemd/user/sdcpd.service source=systemd/sdcpd-user.service
    python=${PYTHON:-python3} manager=--user gpu_source=systemd/gpu-user.conf
fi
socket=${unit%.service}.socket
users=/usr/local/lib/sysusers.d/sdcpd.conf modules=/usr/local/lib/modules-load.d/sdcpd.conf

# A staged installation leaves the machine alone, and so does one where systemd is not running.
systemd() { if [ -z "$root" ] && [ -d /run/systemd/system ]; then systemctl "$manager" "$@"; fi; }

put() {
    mkdir -p "$(dirname "$root$3")"
    install -m "$1" "$2" "$root$3"
}

if [ "$action" = uninstall ]; then
    # The socket goes first, or a connection would start the service again.
    [ ! -e "$root$socket" ] || systemd disable --now sdcpd.socket
    [ ! -e "$root$unit" ] || systemd disable --now sdcpd
    rm -rf "$root$venv" "$root$launcher" "$root$unit" "$root$unit.d" "$root$socket" "$root$socket.d"
    [ "$kind" = user ] || rm -f "$root$users" "$root$modules"
    systemd daemon-reload
    echo "Uninstalled. The configuration ($config), the models and the state are kept."
    exit
fi

if [ "$kind" = system ] && [ -z "$root" ]; then
    case $("$python" -c 'import sys; print(sys.base_prefix)' 2>/dev/null) in /home/* | /root/*)
        echo "The service cannot see into home folders, where $python lives. Name another with PYTHON=..." >&2
        exit 1
        ;;
    esac
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [ -n "${WHEELS:-}" ]; then
    sh scripts/set-up-from-wheels.sh "$python" "$root$venv" "$WHEELS"
else
    # From a copy, so that a build as root leaves nothing in the checkout.
    tar cf - --exclude '*.so' --exclude __pycache__ sdcpd pyproject.toml setup.py MANIFEST.in README.md LICENSE |
        tar xf - -C "$work"
    sh scripts/set-up.sh "$python" "$root$venv" "$work"
fi

# The environment's own scripts hold the staging path; its Python does not.
printf '#!/bin/sh\nexec "%s/bin/python" -P -m sdcpd "$@"\n' "$venv" >"$work/launcher"
put 755 "$work/launcher" "$launcher"
put 644 "$source" "$unit"
put 644 systemd/sdcpd.socket "$socket"
# It may come to hold API keys.
[ -e "$root$config" ] || put 640 config/sdcpd.toml "$config"

# Wheels may hold a GPU's module although no GPU is required.
gpu=$(cat "$root$venv/gpu") can_use_gpu=false
if [ "$gpu" != none ] || [ -n "$(find "$root$venv/lib" -name libggml-vulkan.so)" ]; then can_use_gpu=true; fi
rm -f "$root$unit.d/gpu.conf" "$root$unit.d/cuda.conf" "$root$unit.d/require-gpu.conf"
if $can_use_gpu; then put 644 "$gpu_source" "$unit.d/gpu.conf"; fi
[ "$gpu" = none ] || put 644 systemd/require-gpu.conf "$unit.d/require-gpu.conf"

if [ "$kind" = system ]; then
    cp systemd/sysusers.conf "$work/users"
    rm -f "$root$modules"
    if $can_use_gpu; then
        for group in render video; do
            if getent group "$group" >/dev/null; then echo "m sdcpd $group" >>"$work/users"; fi
        done
    fi
    if [ "$gpu" = cuda ]; then
        put 644 systemd/cuda.conf "$unit.d/cuda.conf"
        # The sandbox keeps the driver from loading this on demand.
        echo nvidia-uvm >"$work/modules"
        put 644 "$work/modules" "$modules"
        [ -n "$root" ] || modprobe nvidia-uvm || true
    fi
    put 644 "$work/users" "$users"
    if [ -z "$root" ]; then
        systemd-sysusers "$users"
        chgrp sdcpd "$config"
        install -d -m 700 -o sdcpd -g sdcpd /var/lib/sdcpd
    fi
fi

systemd daemon-reload
systemd enable sdcpd
# Only the service is restarted, so that systemd keeps its socket open.
systemd try-restart sdcpd
if [ "$kind" = system ]; then start="sudo systemctl start sdcpd"; else start="systemctl --user start sdcpd"; fi
echo "Installed. Settings are in $config. Start it with: $start"
