# The devices that results are quoted for, by tier. The figures are what one unit of each reported.
# The marketed RAM and the chip's name are the makers', in specs.yaml.
source: the probe of 2026-10-04 on AWS Device Farm by ExperimentalMachines/execubench
phones:
  - name: Galaxy S25 Ultra
    maker: Samsung
    model_id: SM-S938U1
    tier: A
    android: "15"
    soc: SM8750
    topology: "2+6"
    max_mhz: 4473.6
    mem_total_gib: 10.86
  - name: Pixel 10
    maker: Google
    model_id: GLBW0
    tier: A
    android: "16"
    soc: Tensor G5
    topology: "1+3+2+2"
    max_mhz: 3782
    mem_total_gib: 11.27
  - name: Galaxy Tab S11
    maker: Samsung
    model_id: SM-X730
    tier: A
    android: "16"
    soc: MT6991
    topology: "1+3+4"
    max_mhz: 3730
    mem_total_gib: 11.25
  - name: Galaxy A56
    maker: Samsung
    model_id: SM-A566U1
    tier: A
    android: "15"
    soc: s5e8855
    topology: "1+3+4"
    max_mhz: 2910
    mem_total_gib: 7.25
  - name: Galaxy S26 Ultra
    maker: Samsung
    model_id: SM-S948U1
    tier: A+
    android: "16"
    soc: SM8850
    topology: "2+6"
    max_mhz: 4742.4
    mem_total_gib: 10.86
  - name: Pixel 11
    maker: Google
    model_id: GUJ0N
    tier: A+
    android: "17"
    soc: Tensor G6
    topology: "1+4+2"
    max_mhz: 4109
    mem_total_gib: 11.37
  - name: Galaxy A36
    maker: Samsung
    model_id: SM-A366U1
    tier: B
    android: "16"
    soc: SM6475
    topology: "4+4"
    max_mhz: 2400
    mem_total_gib: 5.26
  - name: Redmi Note 13 Pro+ 5G
    listed_as: Redmi Note 13+
    maker: Xiaomi
    model_id: 23090RA98G
    tier: B
    android: "15"
    soc: MT6886
    topology: "2+6"
    max_mhz: 2800
    mem_total_gib: 7.20
  - name: Galaxy A17
    maker: Samsung
    model_id: SM-A176U
    tier: B
    android: "16"
    soc: s5e8535
    topology: "2+6"
    max_mhz: 2400
    mem_total_gib: 3.37
  - name: Galaxy S24 Ultra
    maker: Samsung
    model_id: SM-S928U1
    tier: C
    android: "14"
    soc: SM8650
    topology: "1+3+2+2"
    max_mhz: 3398.4
    mem_total_gib: 10.83
  - name: Pixel 9
    maker: Google
    model_id: GUR25
    tier: C
    android: "16"
    soc: Tensor G4
    topology: "1+3+4"
    max_mhz: 3105
    mem_total_gib: 11.28
