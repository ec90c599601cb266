#!/usr/bin/env bash
# Builds carrier.apk. Needs Java and Debian's aapt, zipalign, apksigner and android-framework-res.
# The key is thrown away: the app is never updated, and protects nothing.
set -euo pipefail
here="$(realpath "$(dirname "$0")")"
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
aapt2 link --manifest "$here/AndroidManifest.xml" -I /usr/share/android-framework-res/framework-res.apk -o unsigned.apk
zipalign -f 4 unsigned.apk aligned.apk
keytool -genkeypair -keystore key.p12 -storepass carrier -alias key -keyalg RSA -keysize 2048 -validity 10000 \
    -dname CN=carrier
apksigner sign --ks key.p12 --ks-pass pass:carrier --v4-signing-enabled false --out "$here/carrier.apk" aligned.apk
apksigner verify -v "$here/carrier.apk"
