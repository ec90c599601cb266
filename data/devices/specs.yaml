# What makers publish. ExperimentalMachines/execubench gathered the pages on the date below; they were not checked since.
# None of them gives BF16 TFLOPS or the width of the memory bus.
gathered: 2026-10-04

# `code` is ro.soc.model. Where one code is sold under several names, `only_in` lists the devices that have this one.
chips:
  - code: SM8850
    name: Snapdragon 8 Elite Gen 5
    process: 3 nm
    cpu: 2 x 4.74 GHz, 6 x 3.62 GHz
    memory_supported: LPDDR5X, 5300 MHz
    npu: Hexagon
    url: https://www.qualcomm.com/content/dam/qcomm-martech/dm-assets/documents/Snapdragon-8-Elite-Gen-5-product-brief.pdf
  - code: SM8750
    name: Snapdragon 8 Elite
    process: 3 nm
    cpu: prime cores 4.47 or 4.32 GHz, the others 3.53 GHz
    memory_supported: LPDDR5X, 5300 MHz
    npu: Hexagon
    url: https://docs.qualcomm.com/doc/87-83196-1/87-83196-1_REV_D_Snapdragon_8_Elite_Mobile_Platform_Product_Brief.pdf
  - code: SM8650
    name: Snapdragon 8 Gen 3
    process: 4 nm
    cpu: 1 x 3.4 GHz, 5 x 3.2 GHz, 2 x 2.3 GHz
    memory_supported: LPDDR5X, 4800 MHz
    npu: Hexagon
    url: https://docs.qualcomm.com/bundle/publicresource/87-71408-1_REV_D_Snapdragon_8_gen_3_Mobile_Platform_Product_Brief.pdf
  - code: SM8550
    name: Snapdragon 8 Gen 2
    process: 4 nm
    cpu: 1 x 3.2 GHz (later 3.36 or 3.19), 4 x 2.8 GHz, 3 x 2.0 GHz
    memory_supported: LPDDR5X, 4200 MHz
    npu: Hexagon
    url: https://www.qualcomm.com/content/dam/qcomm-martech/dm-assets/images/company/news-media/media-center/press-kits/summit-2022/day-1/documents/Snapdragon_8_Gen_2_Product_Brief.pdf
  - code: SM6475
    name: Snapdragon 6 Gen 3
    process: 4 nm
    cpu: 4 x 2.4 GHz, 4 x 1.8 GHz
    memory_supported: LPDDR4X, 2100 MHz; LPDDR5, 3200 MHz
    npu: Hexagon
    url: https://www.qualcomm.com/content/dam/qcomm-martech/dm-assets/documents/Snapdragon-6-Gen-3-Product-Brief.pdf
  - code: Tensor G6
    name: Google Tensor G6
    npu: TPU
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - code: Tensor G5
    name: Google Tensor G5
    process: 3 nm (TSMC)
    npu: TPU
    url: https://blog.google/intl/en-in/products/hardware/5-reasons-why-google-tensor-g5-is-a-game-changer-for-pixel/
  - code: Tensor G4
    name: Google Tensor G4
    npu: TPU
    url: https://blog.google/products-and-platforms/devices/pixel/google-pixel-9-pro-xl/
  - code: MT6991
    only_in: [SM-X730]
    name: Dimensity 9400+
    process: 3 nm (TSMC; stated for the Dimensity 9400)
    cpu: 1 Cortex-X925 at 3.73 GHz, 3 Cortex-X4, 4 Cortex-A720
    memory_supported: LPDDR5X, 10667 Mbps
    gpu: Immortalis-G925 MC12
    npu: NPU 890
    url: https://www.mediatek.com/products/smartphones/mediatek-dimensity-9400-plus
  - code: MT6886
    only_in: [23090RA98G]
    name: Dimensity 7200-Ultra
    process: 4 nm
    cpu: 2 Cortex-A715, 6 Cortex-A510, up to 2.8 GHz
    gpu: Mali-G610 MC4
    url: https://www.mi.com/global/product/redmi-note-13-pro-plus-5g/specs/
  - code: s5e8855
    name: Exynos 1580
    process: 4 nm (EUV)
    cpu: 1 Cortex-A720 at 2.9 GHz, 3 Cortex-A720 at 2.6 GHz, 4 Cortex-A520 at 1.95 GHz
    gpu: Xclipse 540
    npu: up to 14.7 TOPS, at a precision that is not stated
    url: https://semiconductor.samsung.com/processor/mobile-processor/exynos-1580/
  - code: s5e8535
    name: Exynos 1330
    process: 5 nm
    cpu: 2 Cortex-A78 at 2.4 GHz, 6 Cortex-A55 at 2.0 GHz
    gpu: Mali-G68 MP2
    url: https://semiconductor.samsung.com/processor/mobile-processor/exynos-1330/

# `model_id` is Device Farm's. A device's ro.product.model is that, its name, or `reported_as`.
products:
  - model_id: SM-S948U1
    name: Galaxy S26 Ultra
    chip: Snapdragon 8 Elite Gen 5 for Galaxy
    ram_gb: [12, 16]
    url: https://news.samsung.com/us/samsung-unveils-galaxy-s26-series-most-intuitive-galaxy-ai-phone-yet/
  - model_id: SM-S942U1
    name: Galaxy S26
    chip: Snapdragon 8 Elite Gen 5 for Galaxy
    ram_gb: [12]
    url: https://news.samsung.com/us/samsung-unveils-galaxy-s26-series-most-intuitive-galaxy-ai-phone-yet/
  - model_id: SM-S938U1
    name: Galaxy S25 Ultra
    chip: Snapdragon 8 Elite for Galaxy
    ram_gb: [12]
    url: https://images.samsung.com/is/content/samsung/assets/us/business/mobile/phones/galaxy-s25/02052025/S25_Series_B2B_Spec_Sheet_HRc.pdf
  - model_id: SM-S931U1
    name: Galaxy S25
    chip: Snapdragon 8 Elite for Galaxy
    ram_gb: [12]
    url: https://images.samsung.com/is/content/samsung/assets/us/business/mobile/phones/galaxy-s25/02052025/S25_Series_B2B_Spec_Sheet_HRc.pdf
  - model_id: SM-S928U1
    name: Galaxy S24 Ultra
    chip: Snapdragon 8 Gen 3 for Galaxy
    ram_gb: [12]
    url: https://www.samsung.com/us/support/answer/ANS10000756/
  - model_id: SM-X710
    name: Galaxy Tab S9
    chip: Snapdragon 8 Gen 2 for Galaxy
    ram_gb: [8, 12]
    url: https://www.samsung.com/us/support/answer/ANS10003691/
  - model_id: SM-X730
    name: Galaxy Tab S11
    chip: Dimensity 9400+
    ram_gb: [12]
    url: https://www.samsung.com/us/tablets/
  - model_id: SM-A566U1
    name: Galaxy A56
    chip: Exynos 1580
    ram_gb: [8]
    url: https://news.samsung.com/us/samsung-new-galaxy-a56-a36-a26-5g-marks-step-forward-with-ai-for-everyone/
  - model_id: SM-A366U1
    name: Galaxy A36
    chip: Snapdragon 6 Gen 3
    ram_gb: [6]
    url: https://news.samsung.com/us/samsung-new-galaxy-a56-a36-a26-5g-marks-step-forward-with-ai-for-everyone/
  - model_id: SM-A176U
    reported_as: SM-A176U1
    name: Galaxy A17
    chip: Exynos 1330
    ram_gb: [4]
    url: https://news.samsung.com/us/samsung-welcomes-galaxy-a17-5g-galaxy-tab-a11-galaxy-ecosystem/
  - model_id: GUJ0N
    name: Pixel 11
    chip: Tensor G6
    ram_gb: [12]
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - model_id: G7SWN
    name: Pixel 11 Pro
    chip: Tensor G6
    ram_gb: [12, 16]
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - model_id: G4HCD
    name: Pixel 11 Pro XL
    chip: Tensor G6
    ram_gb: [12, 16]
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - model_id: GLBW0
    name: Pixel 10
    chip: Tensor G5
    ram_gb: [12]
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - model_id: G4QUR
    name: Pixel 10 Pro
    chip: Tensor G5
    ram_gb: [16]
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - model_id: GUL82
    name: Pixel 10 Pro XL
    chip: Tensor G5
    ram_gb: [16]
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - model_id: GUR25
    name: Pixel 9
    chip: Tensor G4
    ram_gb: [12]
    url: https://support.google.com/pixelphone/answer/7158570?hl=en
  - model_id: 2211133G
    name: Xiaomi 13
    chip: Snapdragon 8 Gen 2
    ram_gb: [8, 12]
    memory_type: LPDDR5X, 8533 Mbps
    url: https://www.mi.com/global/product/xiaomi-13/specs/
  - model_id: 23090RA98G
    name: Redmi Note 13 Pro+ 5G
    chip: Dimensity 7200-Ultra
    ram_gb: [8, 12]
    memory_type: LPDDR5
    url: https://www.mi.com/global/product/redmi-note-13-pro-plus-5g/specs/
