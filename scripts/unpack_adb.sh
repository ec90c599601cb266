#!/usr/bin/env bash
# Unpacks adb, adbd, mksh, toybox and qemu-user from Debian 12 into a folder, for the stand-in phone of the tests.
# Never install adbd: its package starts a root service that asks for no authentication.
set -euo pipefail
out="$(realpath -m "${1:?usage: unpack_adb.sh FOLDER}")"
cmp -s "$0" "$out/complete" && exit 0
script="$(realpath "$0")"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
mirror="$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sort -u | head -n 1)"
[ -n "$mirror" ] || { echo "The stand-in phone needs Debian 12 (bookworm) among apt's sources." >&2; exit 1; }

mkdir -p "$work"/{lists/partial,cache,none,debs}
for suite in bookworm bookworm-backports; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
done > "$work/sources.list"
apt() {
    timeout 600 apt-get -qq -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=3 -o Acquire::Languages=none \
        -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts="$work/none" \
        -o Dir::State::lists="$work/lists" -o Dir::Cache="$work/cache" "$@"
}
apt update
cd "$work/debs"
apt download -t bookworm-backports adbd adb android-lib{log,base,boringssl,cutils,ziparchive} libprotobuf32 libusb-1.0-0
apt download mksh toybox

rm -rf "$out"
mkdir -p "$out"
for package in *.deb; do dpkg -x "$package" "$out"; done
# Of qemu's thirty emulators only one is needed.
apt download qemu-user-static
dpkg --fsys-tarfile qemu-user-static_*.deb | tar -x -C "$out" ./usr/bin/qemu-aarch64-static
cp "$script" "$out/complete"
