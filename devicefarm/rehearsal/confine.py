"""Runs a test spec's script with only the given variables, and where it can, with some folders out of sight.

It is started by its path, and imports nothing of execubench.
"""

import json
import shlex
import signal
import subprocess
import sys

NAMESPACES = (["unshare", "--mount"], ["unshare", "--mount", "--map-root-user"])


def _namespace() -> list[str]:
    trial = ["sh", "-c", "mount -t tmpfs none /mnt"]
    for command in NAMESPACES if sys.platform == "linux" else ():
        try:
            subprocess.run([*command, *trial], capture_output=True, timeout=30, check=True)
        except (OSError, subprocess.SubprocessError):
            continue
        return command
    return []


def main() -> None:
    script, folder, variables, hidden = json.loads(sys.argv[1])
    signal.signal(signal.SIGTERM, lambda *_: None)  # The script gets it too, and is waited for.
    namespace = _namespace()
    hiding = "".join(f"mount -t tmpfs -o ro none {shlex.quote(each)} && " for each in hidden if namespace)
    command = [*namespace, "bash", "-c", f'{hiding}exec bash "$0"', script]
    sys.exit(subprocess.run(command, cwd=folder, env=variables, check=False).returncode)


if __name__ == "__main__":
    main()
