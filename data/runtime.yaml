# The ExecuTorch version that plans use unless they name another.
default: "1.5.1"

# Each version has a hash-pinned lock in requirements/ (`make locks`).
versions:
  "1.4.1": {torch: "2.13.0"}
  "1.5.1": {torch: "2.13.0"}
  # 1.6.0 declares torch 2.15.0. It gives the same outputs on 2.13.0, and one torch keeps versions comparable.
  "1.6.0":
    torch: "2.13.0"
    # Its Linux binding links to this. Only the Linux wheel says so, and a lock for all systems reads another.
    also: ["nvidia-cuda-runtime>=13,<14; sys_platform == 'linux'"]
