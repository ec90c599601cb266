"""A run's test spec. All of it is in the `test` phase: Device Farm ignores a failure in any other."""

import yaml

from execubench.devicefarm.package.libraries import CHECKSUMS, PYTHON
from execubench.devicefarm.package.packer import OWN_CHECKSUMS, order_file

TEST_HOST = "amazon_linux_2023"


def spec_text(run: str, checksums_sha256: str, native: bool) -> str:
    # Asked for a version that it lacks, devicefarm-cli leaves the default in place.
    check_python = [] if native else [f"python3 -c 'import sys; sys.exit(sys.version[:5] != \"{PYTHON}.\")'"]
    commands = [
        'export EXECUBENCH_STARTED="$(date +%s)" ANDROID_SERIAL="$DEVICEFARM_DEVICE_UDID"',
        'export EXECUBENCH_CACHE="$(mktemp -d)" ADBUTILS_ADB_PATH="$(command -v adb)"',
        f"devicefarm-cli use python {PYTHON}",
        *check_python,
        'cd "$DEVICEFARM_TEST_PACKAGE_PATH"',
        f"echo '{checksums_sha256}  {OWN_CHECKSUMS}' | sha256sum --quiet -c -",
        f"sha256sum --quiet -c {OWN_CHECKSUMS} {CHECKSUMS}",
        f'python3 -I -S -X utf8 start.py {order_file(run)} "$EXECUBENCH_STARTED"',
    ]
    spec = {
        "version": 0.1,
        "android_test_host": TEST_HOST,
        "phases": {"test": {"commands": commands}},
        "artifacts": ["$DEVICEFARM_LOG_DIR"],
    }
    return yaml.safe_dump(spec, sort_keys=False, width=1000)
