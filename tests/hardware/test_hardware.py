"""The inventory, through the real NVML binding."""

from dataclasses import replace

import pytest

from launcher import BadInput, Refusal
from launcher.hardware import nvml
from launcher.hardware.devices import choose_precision
from launcher.hardware.host import usable_cores, usable_host_bytes
from launcher.hardware.inventory import HardwareFlags, find_hardware, in_cudas_order
from tests.support.gpus import card

GIB = 2**30
FOUR = [card("GPU-aa01", 16), card("GPU-aa02", 24), card("GPU-bb03", 40), card("GPU-cc04", 80)]


def sizes(**flags):
    return [device.memory_bytes / GIB for device in find_hardware(HardwareFlags(**flags), to_run=False).devices]


def refusal(to_run=False):
    with pytest.raises(Refusal) as raised:
        find_hardware(HardwareFlags(), to_run)
    assert raised.value.code == "devices"
    return raised.value.message


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("0,2", [16, 40]),
        ("3,1", [80, 24]),
        ("0, 1", [16, 24]),
        ("0,1,", [16, 24]),
        ("GPU-cc04,GPU-aa01", [80, 16]),
        ("GPU-b,GPU-aa02", [40, 24]),
    ],
)
def test_each_visible_card_is_budgeted_as_the_one_that_it_is(install_cards, monkeypatch, written, expected):
    install_cards(*FOUR)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", written)
    assert sizes() == expected


@pytest.mark.parametrize(
    ("written", "used"),
    [
        *((written, "only GPU 0") for written in ("0 1", "0-3", "0;1", "0\uff0c1", "0,7", "0,GPU-bb03")),
        *((written, "no GPU") for written in ("0,0", "[0,1]", "all", '"0,1"', "GPU-aa", "GPU-zz")),
        ("0,2,-1,1", "only GPU 0, 2"),
    ],
)
def test_a_list_that_cuda_would_shorten_is_refused_with_both_readings(install_cards, monkeypatch, written, used):
    install_cards(*FOUR)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", written)
    assert f"is {written!r}, but CUDA would use {used}:" in refusal()


@pytest.mark.parametrize("name", ["CUDA_VISIBILE_DEVICES", "CUDA_VISIBLE_DEVICE", "cuda_visible_devices"])
def test_a_misspelt_variable_is_named(install_cards, monkeypatch, name):
    install_cards(*FOUR)
    monkeypatch.setenv(name, "0,1")
    assert f"{name}=0,1 has no effect" in refusal()


def test_other_programs_variables_are_not_misspellings(install_cards, monkeypatch):
    install_cards(*FOUR)
    for name in (
        "NVIDIA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "OLD_CUDA_VISIBLE_DEVICES",
        "CUDA_VISIBLE_DEVICES_OLD",
    ):
        monkeypatch.setenv(name, "all")
    assert len(sizes()) == 4


def test_one_mig_slice_has_its_own_size_and_two_are_refused(install_cards, monkeypatch):
    install_cards(card("GPU-a", 80), card("MIG-1", 10, of=0), card("MIG-2", 20, of=0))
    assert "MIG slice" in refusal()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2")
    assert sizes() == [20]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1,MIG-2")
    assert "only one slice" in refusal()


def test_why_there_is_no_gpu(install_cards, monkeypatch):
    assert "no working NVIDIA driver" in refusal()
    install_cards(*FOUR)
    assert "CPU build" in refusal(to_run=True) or "CUDA does not start" in refusal(to_run=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES='' hides them all" in refusal()


def test_memory_that_others_use_and_a_displays_reserve_are_left_alone(install_cards):
    install_cards(card("GPU-a", 24, used=3, display=1), card("GPU-b", 47, name="NVIDIA GeForce RTX 4090"))
    assert sizes() == [20, 47]
    assert sizes(memory_limit="22GiB") == [20, 22]


def test_links_and_precision_follow_the_cards(install_cards):
    install_cards(card("GPU-a", nvlink=1), card("GPU-b", nvlink=1))
    joined = find_hardware(HardwareFlags(), False)
    install_cards(card("GPU-a", nvlink=1), card("GPU-b", 16, "Tesla T4", (7, 5)))
    mixed = find_hardware(HardwareFlags(), False)
    assert [(one.link, choose_precision("auto", one)) for one in (joined, mixed)] == [
        ("nvlink", "bf16"),
        ("pcie", "fp16"),
    ]
    assert [device.speed.half_flops for device in mixed.devices] == [312e12, 65e12]


def test_cudas_own_numbering_is_followed_or_refused(install_cards):
    install_cards(*FOUR)
    listed = nvml.list_gpus()
    fastest_first = [replace(gpu, index=index, used_bytes=1) for index, gpu in enumerate(listed[::-1])]
    assert in_cudas_order(listed, listed, fastest_first) == listed[::-1]
    with pytest.raises(Refusal, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        in_cudas_order(listed[:1], listed, fastest_first[:1])


def test_described_hardware_reads_nothing_of_this_machine(install_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "nonsense")
    hardware = find_hardware(HardwareFlags(gpus="1xRTX 3090,2xt4,1x24GiB", nodes=2), False)
    assert [device.name for device in hardware.devices] == ["RTX3090", "T4", "T4", "24GiB"] * 2
    assert (hardware.nodes, hardware.link, hardware.host_bytes) == (2, "pcie", None)
    assert sizes(gpus="2xH100", memory_limit="20G,0.5GiB") == [20, 0.5]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"gpus": "2xA100"}, "A100-40GB or A100-80GB"),
        ({"gpus": "2xH1000"}, "Did you mean H100"),
        ({"gpus": "0xH100"}, "1 to 128"),
        ({"gpus": "8xH100", "nodes": 10**6}, "at most 4,096"),
        ({"cpu_ranks": 2, "memory_limit": "20"}, "with its unit"),
        ({"cpu_ranks": 2, "memory_limit": "1G,1G,1G"}, "3 sizes for 2 devices"),
        ({"cpu_ranks": 2, "gpus": "1xT4"}, "Give one"),
    ],
)
def test_bad_flags(flags, complaint):
    with pytest.raises(BadInput, match=complaint):
        sizes(**flags)


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_host_memory_is_the_jobs_limit_and_not_the_nodes(tmp_path, monkeypatch, membership, file):
    for path, text in {
        "proc/self/cgroup": membership,
        f"sys/fs/cgroup/{file}": "300000000",
        "sys/fs/cgroup/memory.max": "max",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert usable_host_bytes(tmp_path)[0] == 300_000_000
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert usable_host_bytes(tmp_path) == (100 * 2**20, "this SLURM job's limit")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_quota_of_processor_time_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    for path, text in ({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert len(usable_cores(tmp_path)) == cores


@pytest.mark.parametrize(
    ("written", "name", "link"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100-80GB", "nvlink"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB-PCIe", "pcie"),
        ("A100-PCIE-40GB", "A100-40GB-PCIe", "pcie"),
        ("Tesla V100-PCIE-32GB", "V100-32GB", "pcie"),
        ("NVIDIA H100 80GB HBM3", "H100", "nvlink"),
        ("h100-pcie", "H100-PCIe", "pcie"),
        ("NVIDIA H100 NVL", "H100-NVL", "pcie"),
        ("NVIDIA GH200 480GB", "GH200", "nvlink"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000", "pcie"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000Ada", "pcie"),
        ("RTX A5000", "A5000", "pcie"),
        *((name, name, "pcie") for name in ("A10", "A10G", "A40", "L40", "L40S")),
    ],
)
def test_a_card_is_known_as_its_driver_spells_it_and_only_sxm_cards_have_nvlink(written, name, link):
    described = find_hardware(HardwareFlags(gpus=f"4x{written}"), to_run=False)
    assert (described.devices[0].name, described.link) == (name, link)
    assert any("no kernels" in note for note in described.notes) == name.startswith("V100")


@pytest.mark.parametrize(("fabrics", "link"), [((1, 1, 1, 1), "nvlink"), ((1, 1, 2, 2), "pcie"), ((1, 1), "nvlink")])
def test_bridges_between_pairs_are_no_nvlink_between_all(install_cards, fabrics, link):
    install_cards(*(card(f"GPU-{at}", name="NVIDIA H100 NVL", nvlink=fabric) for at, fabric in enumerate(fabrics)))
    assert find_hardware(HardwareFlags(), to_run=False).link == link


def test_a_card_that_this_torch_has_no_kernels_for_and_rocm_are_refused_by_name(install_cards, monkeypatch):
    install_cards(card("GPU-a", name="Tesla V100-SXM2-32GB", capability=(7, 0)), card("GPU-b", capability=(8, 9)))
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])
    assert "no kernels for Tesla V100-SXM2-32GB (capability 7.0)" in refusal()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert sizes() == [40]
    monkeypatch.setattr("torch.version.hip", "7.1")
    assert "ROCm" in refusal()


def test_unified_memory_is_counted_once_and_wsl_is_named(install_cards, monkeypatch):
    install_cards(card("GPU-a", 0, "NVIDIA GB10", (12, 1)))
    monkeypatch.setattr("launcher.hardware.inventory.usable_host_bytes", lambda: (120 * GIB, "available"))
    monkeypatch.setattr("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    found = find_hardware(HardwareFlags(), to_run=False)
    assert (found.devices[0].memory_bytes, found.host_bytes) == (104 * GIB, 16 * GIB)
    assert all(word in " ".join(found.notes) for word in ("unified memory", "WSL2"))
