#!/usr/bin/env bash
# Makes tests/fixtures/apk: manifests under ExecuServe's name, with no code, for the stand-in phone to "install".
# Needs Debian's aapt and android-framework-res.
set -euo pipefail
out="$(realpath "$(dirname "$0")/../tests/fixtures/apk")"
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
mkdir assets

apk() { # FILE PACKAGE VERSION_NAME VERSION_CODE DIALECT
    echo "<manifest xmlns:android='http://schemas.android.com/apk/res/android' package='$2'
        android:versionName='$3' android:versionCode='$4'><application android:hasCode='false'/></manifest>" \
        > AndroidManifest.xml
    echo "stand-in: package=$2 name=$3 code=$4 dialect=$5;" > assets/about.txt
    aapt package -f -0 txt -M AndroidManifest.xml -A assets -I /usr/share/android-framework-res/framework-res.apk \
        -F "$out/$1.apk"
}
app=org.experimentalmachines.execuserve
apk released $app 0.1.1 74 released
apk newer $app 0.1.2 77 released
apk contract $app.debug 0.2.0-debug 100 contract
apk other com.example.other 1.0 1 released
