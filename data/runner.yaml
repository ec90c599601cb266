# What the built-in engine's runner is built from. Every file is checked against its sha256.

# ExecuTorch's wheels for this Python and manylinux_2_28. 1.4.1 has no shared runtime libraries.
python: "3.11"
wheels:
  "1.5.1":
    aarch64: 8ee02348a3ea80ddf770822911ebf78da616b73afce0fbaaa79f23311c88c66a
    x86_64: 274c28c2fe2b76acb03f9fa381537425c40e0098dcf886baf6d97a1a55ffe300
  "1.6.0":
    aarch64: 74ab544352a6c8034fac51f16855c9b07d50c48ea3c2fb9953e49c4991d4a11f
    x86_64: b63361e9d0b4702f4ff9a4e01471595f3913aa40e05160ae164ad7594dccc72f

# For the aar engine. ExecuTorch's AAR depends on it, and holds neither it nor the C++ library.
fbjni:
  coordinates: com.facebook.fbjni:fbjni:0.7.0
  sha256: 7e319ae110ac5e5ef18904170aea5c3e753e915d196699d7fd39d36c8e1dfe36

# The versions of ExecuTorch that are known to have an AAR. Another one is looked for, and may have none.
aar_versions: ["1.0.1", "1.1.0", "1.2.0", "1.3.1", "1.4.0", "1.5.1"]
qnn:
  # Versions of com.qualcomm.qti:qnn-runtime: that which those AARs are built with, and those that newer chips need.
  runtime: "2.37.0"
  runtime_by_chip: {SM8850: "2.39.3"}
  # The only one that works with the QNN of requirements/qnn-simulator.in.
  simulator_executorch: "1.6.0"
# Packages of conda-forge. glibc 2.28 calls neither rseq nor clone3, which old Android kernels lack.
# The headers are those of GCC 13, which compiled the wheels.
glibc: "2.28"
architectures:
  aarch64:
    loader: ld-linux-aarch64.so.1
    sysroot:
      file: noarch/sysroot_linux-aarch64-2.28-h585391f_9.conda
      sha256: 1bd2db6b2e451247bab103e4a0128cf6c7595dd72cb26d70f7fadd9edd1d1bc3
    headers:
      file: noarch/libstdcxx-devel_linux-aarch64-13.4.0-hfee918e_120.conda
      sha256: f4c6df2f428657e056984a98ae4212277d79af3127f085254d8a2722d075cb39
    libstdcxx:
      file: linux-aarch64/libstdcxx-16.2.0-hef695bb_7.conda
      sha256: b241a3acfa9cdb1359112864a1241225533c92642de3000d52ae65ef5d3a9786
    libgcc:
      file: linux-aarch64/libgcc-16.2.0-h205dda4_7.conda
      sha256: eae7a3449d5a3b5351c5427137c076cc3fc826645c7bfc42dc10772b783826f1
  x86_64:
    loader: ld-linux-x86-64.so.2
    sysroot:
      file: noarch/sysroot_linux-64-2.28-h4ee821c_9.conda
      sha256: c47299fe37aebb0fcf674b3be588e67e4afb86225be4b0d452c7eb75c086b851
    headers:
      file: noarch/libstdcxx-devel_linux-64-13.4.0-h6963c3b_120.conda
      sha256: c322903ff3c6330ad9a9da72b2b86503595fc072a7d90405021491168c21701c
    libstdcxx:
      file: linux-64/libstdcxx-16.2.0-h934c35e_7.conda
      sha256: fa7018298629fc429971fffd6ecba3d27a7b02e4e890d6a93ea01ffebe8cb745
    libgcc:
      file: linux-64/libgcc-16.2.0-ha9f2e26_7.conda
      sha256: e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea
