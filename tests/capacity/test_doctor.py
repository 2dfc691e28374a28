import json
import math
import os
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest

from vllm_hybrid_moe import machine
from vllm_hybrid_moe.capacity import findings, probing
from vllm_hybrid_moe.capacity.hardware import Rates
from vllm_hybrid_moe.capacity.sizes import GIB
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.moe.gpu.emulated_kernels import EmulatedStep

HUGE_PAGES, BALANCING = (
    "sys/kernel/mm/transparent_hugepage/enabled",
    "proc/sys/kernel/numa_balancing",
)
Memory, Mount = namedtuple("Memory", "total available"), namedtuple("Mount", "mountpoint fstype")


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(probing, "PROBED_BYTES", 2**25)


def test_doctor_describes_the_machine_and_passes(capsys):
    main(["doctor", "--json"])
    facts = json.loads(capsys.readouterr().out)
    errors = [value for name, value in facts.items() if name.endswith("_error")]
    assert facts["passed"] and facts["cores"] >= 1 and facts["device"] == "host"
    assert facts["bandwidth_gb_s"] > 0 and facts["cures"].keys() <= facts.keys()
    assert len(errors) == 20 and all(0 < error < 0.03 for error in errors)


def test_doctor_fails_on_a_device_that_drops_work(monkeypatch, capsys):
    monkeypatch.setattr(EmulatedStep, "run_full", lambda *_: None)
    with pytest.raises(SystemExit, match="do not serve"):
        main(["doctor"])
    assert "streamed_batch_error" in capsys.readouterr().out


def test_doctor_reports_what_it_found_before_a_fault(monkeypatch, capsys):
    monkeypatch.setenv("HYBRID_MOE_ISA", "mmx")
    with pytest.raises(SystemExit, match="HYBRID_MOE_ISA"):
        main(["doctor"])
    assert "numa_nodes" in capsys.readouterr().out


def test_a_missing_extension_is_one_line():
    program = (
        "import sys; sys.modules['vllm_hybrid_moe.native.cpu_ext'] = None;"
        "from vllm_hybrid_moe.cli import main; main(['doctor'])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("hybrid-moe: The CPU extension cannot be")


def cures(*parts):
    found = findings.Findings()
    for part in parts:
        part(found)
    return found.cures


@pytest.fixture
def sound_machine(tmp_path, monkeypatch):
    """Returns a function that changes one of the kernel's files."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")

    write(HUGE_PAGES, "always [madvise] never")
    write(BALANCING, "0")
    monkeypatch.setattr(findings, "ROOT", tmp_path)
    monkeypatch.setattr(findings, "bind_memory", lambda node: None)
    monkeypatch.setattr(machine, "numa_nodes", lambda: 2)
    monkeypatch.setattr(machine, "cpu_quota", lambda: math.inf)
    monkeypatch.setattr(machine, "total_memory", lambda: 128 * GIB)
    monkeypatch.setattr("os.cpu_count", lambda: len(os.sched_getaffinity(0)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: Memory(128 * GIB, 120 * GIB))
    monkeypatch.setattr("psutil.cpu_percent", lambda seconds: 0)
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [Mount("/", "ext4")])
    monkeypatch.setattr("resource.getrlimit", lambda kind: (8 * 2**20,) * 2)
    monkeypatch.setattr(probing, "cpu_peak", lambda: Rates(1e13, 1e13))
    monkeypatch.setattr(probing, "free_disk", lambda folder: 10**12)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    return write


def refuse(node):
    raise PermissionError


PARTS = findings.software, findings.processors, findings.memory, findings.speed, findings.cache


@pytest.mark.parametrize(
    "target, value, name, cure",
    [
        (HUGE_PAGES, "always madvise [never]", "huge_pages", "echo madvise"),
        (BALANCING, "1", "numa_nodes", "numa_balancing=0"),
        ("VLLM_PLUGINS", "hybrid_moe", "plugins", "hybrid_moe_host"),
        ("HYBRID_MOE_CACHE", __file__, "cache", "HYBRID_MOE_CACHE"),
        (f"{findings.__name__}.bind_memory", refuse, "numa_nodes", "SYS_NICE"),
        (f"{machine.__name__}.cpu_quota", lambda: 0.5, "cpu_quota", "--cpus"),
        (f"{machine.__name__}.total_memory", lambda: 64 * GIB, "memory_gib", "--memory"),
        (f"{probing.__name__}.cpu_peak", lambda: Rates(1e9, 1e12), "bandwidth_gb_s", "channel"),
        (f"{probing.__name__}.free_disk", lambda _: 10**9, "cache_free_gb", "hybrid-moe cache"),
        ("os.cpu_count", lambda: 9999, "cores", "taskset"),
        ("psutil.virtual_memory", lambda: Memory(128 * GIB, GIB), "memory_gib", "host_budget"),
        ("psutil.cpu_percent", lambda seconds: 100, "int8_peak_gmac_s", "Stop them"),
        ("psutil.disk_partitions", lambda all: [Mount("/", "tmpfs")], "cache", "in RAM"),
        ("torch.cuda.is_available", lambda: True, "lock_limit_mib", "memlock=-1"),
    ],
)
def test_each_fault_has_its_cure(sound_machine, monkeypatch, target, value, name, cure):
    assert not cures(*PARTS)
    if callable(value):
        monkeypatch.setattr(target, value)
    else:
        (monkeypatch.setenv if target.isupper() else sound_machine)(target, value)
    found = cures(*PARTS)
    assert list(found) == [name] and cure in found[name]


def test_a_slower_instruction_set_is_pointed_out(monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_ISA", "scalar")
    assert "instruction_set" in cures(findings.instructions)


def test_a_card_that_is_counted_but_cannot_be_opened(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert list(cures(lambda found: findings.gpus(found, ["0000:3b:00.0"]))) == ["gpus"]


def test_an_old_crowded_card_in_a_narrow_slot(sound_machine, monkeypatch):
    card = SimpleNamespace(name="T4", major=7, minor=5, total_memory=16 * GIB)
    card.pci_domain_id, card.pci_bus_id, card.pci_device_id = 0, 0x3B, 0
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: card)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda index: (4 * GIB, 16 * GIB))
    for name, lanes in (("current", "4"), ("max", "16")):
        sound_machine(f"sys/bus/pci/devices/0000:3b:00.0/{name}_link_width", lanes)
    cure = cures(lambda found: findings.gpus(found, []))["gpu_0"]
    assert all(part in cure for part in ("capability 8.0", "4 of its 16", "4 GiB are free"))
