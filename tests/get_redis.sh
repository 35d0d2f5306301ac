#!/usr/bin/env bash
# Puts a redis-server in $1/bin, from conda-forge or from Debian's packages.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$(dirname "$1")"
prefix=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")

for conda in micromamba mamba conda; do
    if command -v $conda > /dev/null; then
        $conda create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge redis-server && exit
        rm -rf "$prefix"
    fi
done

cd "$scratch"
apt-get install --simulate --no-install-recommends redis-tools | awk '/^Inst/ {print $2}' | xargs apt-get download -qq
for package in *.deb; do dpkg --extract "$package" root; done
mkdir -p "$prefix/bin"
cp -P root/usr/lib/*/*.so* "$prefix/" 2> /dev/null || true
cp root/usr/bin/redis-check-rdb "$prefix/redis-server"  # one program, which goes by its name
printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s/redis-server" "$@"\n' "$prefix" "$prefix" > "$prefix/bin/redis-server"
chmod +x "$prefix/bin/redis-server"
