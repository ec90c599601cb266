"""The dumps of an invented phone, written for these tests."""

SERIAL = "R5CX9PLANTED7"
# CPUs, MIDR, top kHz.
DOMAINS = [((0, 1, 2, 3), "410fd801", 1950000), ((4, 5, 6), "410fd811", 2600000), ((7,), "410fd821", 3012500)]


def cpus_dump(domains=DOMAINS):
    count = sum(len(cpus) for cpus, _, _ in domains)
    return "".join(
        f"== cpu{cpu}\ncpufreq/cpuinfo_max_freq={khz}\ncpufreq/related_cpus={' '.join(map(str, cpus))}\n"
        f"topology/core_siblings_list=0-{count - 1}\nregs/identification/midr_el1=0x00000000{midr}\n"
        for cpus, midr, khz in domains
        for cpu in cpus
    )


def thermal_dump(*current, status=1):
    entries = [f"\tTemperature{{mValue={c}, mType={kind}, mName={name}, mStatus=0}}\n" for name, kind, c in current]
    return (
        f"IsStatusOverride: false\nThermal Status: {status}\nCached temperatures:\n"
        "\tTemperature{mValue=88.0, mType=0, mName=big, mStatus=0}\nHAL Ready: true\n"
        f"Current temperatures from HAL:\n{''.join(entries)}Current cooling devices from HAL:\n"
        "\tCoolingDevice{mValue=99, mType=0, mName=fan}\n"
    )


DUMPS = {
    "getprop": f"""[persist.radio.imei]: [{SERIAL}]
[persist.sys.note]: [first line
[ro.boot.hardware.cpu.pagesize]: [{SERIAL}]
[ro.board.platform]: [heron]
[ro.boot.wifimac]: [{SERIAL}]
[ro.build.fingerprint]: [acme/one/one:15/AB1/100:user/release-keys]
[ro.build.version.release]: [15]
[ro.product.cpu.abilist]: [arm64-v8a,armeabi-v7a]
[ro.product.model]: [Acme One]
[ro.product.system.model]: [generic]
[ro.serialno]: [{SERIAL}]
[ro.soc.model]: [AC100]
""",
    "uname": f"Linux {SERIAL} 6.1.0-acme #1 SMP PREEMPT aarch64 Toybox\n",
    "cpus": cpus_dump(),
    "cpufreq_policies": "".join(
        f"== /sys/devices/system/cpu/cpufreq/policy{cpus[0]}\naffected_cpus={' '.join(map(str, cpus))}\n"
        f"cpuinfo_max_freq={khz}\nscaling_governor=<unreadable>\n"
        for cpus, _, khz in DOMAINS
    ),
    "cpuinfo": "".join(
        f"processor\t: {cpu}\nFeatures\t: fp asimd{' sve' * (cpu == 7)}\nCPU implementer\t: 0x{midr[:2]}\n"
        f"CPU variant\t: 0x0\nCPU part\t: 0x{midr[4:7]}\n\n"
        for cpus, midr, _ in DOMAINS
        for cpu in cpus
    )
    + f"Serial\t\t: {SERIAL}\n",
    "meminfo": "MemTotal:        7500000 kB\nActive(anon):      12 kB\nSwapTotal:       4000000 kB\n",
    "battery": "Current Battery Service state:\n  USB powered: true\n  Max charging voltage: 5000000\n  status: 2\n"
    f"  level: 80\n  scale: 100\n  voltage: 4100\n  temperature: 312\n  sn: {SERIAL}\n[History]\ntemperature: 450\n",
    "thermalservice": thermal_dump(("big", 0, 41.5), ("little", 0, 39.0), ("back", 3, 33.0), ("second", 2, 0.0)),
    "thermal_zones": "thermal_zone0 cpu0 45000\nthermal_zone1 soc 100\n",
    "vkjson": f'"deviceName" : "Acme G1 MC2",\n"deviceUUID" : "{SERIAL}",\n',
    "surfaceflinger_gles": "GLES: Acme Co., Ltd., Acme G1, OpenGL ES 3.2 v1\n",
    "npu_libs": "libinput.so\nlibcredential.so\nlibnightphoto.so\nlibQnnHtp.so\n",
    "capabilities": "== cmd power set-fixed-performance-mode-enabled true\nexit=0\n== id\nuid=2000(shell)\n",
}


def write_dumps(folder, dumps=DUMPS):
    folder.mkdir(parents=True)
    for name, text in dumps.items():
        (folder / f"{name}.txt").write_text(text)
    return folder
