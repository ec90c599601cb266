"""Signs a published folder with an SSH key, through OpenSSH's ssh-keygen.

The signature is of `publication.json`, which has the hash of every other file.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError
from execubench.store.published import signature_file

# A signature that was made for git or for mail is none for us.
NAMESPACE = "execubench"
# Enough to type a passphrase, or to touch a hardware key.
TIMEOUT_S = 300
PUBLIC_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|sk)-\S+ [A-Za-z0-9+/]+=*)")
FINGERPRINT = re.compile(r"SHA256:\S+")


def sign(file: Path, key: Path) -> None:
    """Write a file's signature beside it. ``key`` is a private key, or the public key of one that ssh-agent has."""
    done = _ssh_keygen("sign", "-f", str(key), "-n", NAMESPACE, str(file))
    if done.returncode:
        said = " ".join(done.stderr.split())[-300:]
        raise ExecubenchError(f"Can't sign with {key.name}: {said} Give an SSH private key, as in ~/.ssh/id_ed25519.")


def signer_of(file: Path, signers: Path) -> str | None:
    """Return the fingerprint of the key that signed a file, if that is one of the public keys in ``signers``."""
    lines = [line.strip() for line in read_user_text(signers, MIB).splitlines() if not line.lstrip().startswith("#")]
    if not any(map(PUBLIC_KEY.search, lines)):
        raise ExecubenchError(f"{signers.name} holds no SSH public key. Give a .pub file, or an allowed_signers file.")
    # A bare key gets a name. A line that has one keeps it, with its options, such as an end of validity.
    allowed = "".join(f"signer {line}\n" if PUBLIC_KEY.match(line) else f"{line}\n" for line in lines)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as listed:
        listed.write(allowed)
        listed.flush()
        about = ("-f", listed.name, "-s", str(signature_file(file)))
        for name in _ssh_keygen("find-principals", *about).stdout.split():
            done = _ssh_keygen("verify", *about, "-I", name, "-n", NAMESPACE, given=file)
            if not done.returncode and (fingerprint := FINGERPRINT.search(done.stdout)):
                return fingerprint[0]
    return None


def _ssh_keygen(*words: str, given: Path | None = None) -> subprocess.CompletedProcess[str]:
    text = given.read_bytes() if given else None
    try:
        done = subprocess.run(
            ["ssh-keygen", "-Y", *words], input=text, capture_output=True, timeout=TIMEOUT_S, check=False
        )
    except FileNotFoundError:
        raise ExecubenchError("Signatures need ssh-keygen. Install OpenSSH 8.2 or later.") from None
    except subprocess.TimeoutExpired:
        raise ExecubenchError(f"ssh-keygen did not finish in {TIMEOUT_S} s. Add the key to ssh-agent.") from None
    said = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
    return subprocess.CompletedProcess(done.args, done.returncode, *said)
