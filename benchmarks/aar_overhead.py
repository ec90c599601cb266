"""What measuring costs on Android's library: the decode rate under the harness, beside a bare loop's."""

from . import overhead


def main() -> bool:
    return overhead.main(on_android_library=True)
