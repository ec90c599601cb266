# Core designs by the implementer and part fields of Arm's MIDR_EL1 register. A part number means nothing by itself.
# The numbers are those in pytorch/cpuinfo's src/arm/uarch.c and in the probe credited in phones.yaml.
# The class is that of the design, whatever its clock. A design without one leaves `all_big_cores` open.
designs:
  # Arm
  - {implementer: "0x41", part: "0xd03", name: Cortex-A53, core_class: efficiency}
  - {implementer: "0x41", part: "0xd05", name: Cortex-A55, core_class: efficiency}
  - {implementer: "0x41", part: "0xd46", name: Cortex-A510, core_class: efficiency}
  - {implementer: "0x41", part: "0xd80", name: Cortex-A520, core_class: efficiency}
  - {implementer: "0x41", part: "0xd8a", name: C1-Nano, core_class: efficiency}
  - {implementer: "0x41", part: "0xd09", name: Cortex-A73, core_class: performance}
  - {implementer: "0x41", part: "0xd0a", name: Cortex-A75, core_class: performance}
  - {implementer: "0x41", part: "0xd0b", name: Cortex-A76, core_class: performance}
  - {implementer: "0x41", part: "0xd0d", name: Cortex-A77, core_class: performance}
  - {implementer: "0x41", part: "0xd41", name: Cortex-A78, core_class: performance}
  - {implementer: "0x41", part: "0xd47", name: Cortex-A710, core_class: performance}
  - {implementer: "0x41", part: "0xd4d", name: Cortex-A715, core_class: performance}
  - {implementer: "0x41", part: "0xd81", name: Cortex-A720, core_class: performance}
  - {implementer: "0x41", part: "0xd87", name: Cortex-A725, core_class: performance}
  - {implementer: "0x41", part: "0xd44", name: Cortex-X1, core_class: performance}
  - {implementer: "0x41", part: "0xd48", name: Cortex-X2, core_class: performance}
  - {implementer: "0x41", part: "0xd4e", name: Cortex-X3, core_class: performance}
  - {implementer: "0x41", part: "0xd82", name: Cortex-X4, core_class: performance}
  - {implementer: "0x41", part: "0xd85", name: Cortex-X925, core_class: performance}
  - {implementer: "0x41", part: "0xd8b", name: C1-Pro, core_class: performance}
  - {implementer: "0x41", part: "0xd8c", name: C1-Ultra, core_class: performance}
  - {implementer: "0x41", part: "0xd90", name: C1-Premium, core_class: performance}
  - {implementer: "0x41", part: "0xd04", name: Cortex-A35}
  - {implementer: "0x41", part: "0xd07", name: Cortex-A57}
  - {implementer: "0x41", part: "0xd08", name: Cortex-A72}
  - {implementer: "0x41", part: "0xd4b", name: Cortex-A78C}
  - {implementer: "0x41", part: "0xd8f", name: Cortex-A320}
  # Qualcomm
  - {implementer: "0x51", part: "0x801", name: Kryo 2xx Silver, core_class: efficiency}
  - {implementer: "0x51", part: "0x803", name: Kryo 3xx Silver, core_class: efficiency}
  - {implementer: "0x51", part: "0x805", name: Kryo 4xx Silver, core_class: efficiency}
  - {implementer: "0x51", part: "0x800", name: Kryo 2xx Gold, core_class: performance}
  - {implementer: "0x51", part: "0x802", name: Kryo 3xx Gold, core_class: performance}
  - {implementer: "0x51", part: "0x804", name: Kryo 4xx Gold, core_class: performance}
  - {implementer: "0x51", part: "0x001", name: Oryon, core_class: performance}
  - {implementer: "0x51", part: "0x002", name: Oryon (third generation), core_class: performance}
  - {implementer: "0x51", part: "0x201", name: Kryo}
  - {implementer: "0x51", part: "0x205", name: Kryo}
  - {implementer: "0x51", part: "0x211", name: Kryo}
  # Samsung
  - {implementer: "0x53", part: "0x001", name: Exynos M1, variant: 1}
  - {implementer: "0x53", part: "0x001", name: Exynos M2, variant: 4}
  - {implementer: "0x53", part: "0x002", name: Exynos M3}
  - {implementer: "0x53", part: "0x003", name: Exynos M4}
  - {implementer: "0x53", part: "0x004", name: Exynos M5}
  # HiSilicon
  - {implementer: "0x48", part: "0xd40", name: Kirin 980 big or middle core}
