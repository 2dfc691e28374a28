"""When the platform steps in, and how it sizes the KV cache."""

import sys
from importlib.metadata import EntryPoint

import pytest

from vllm_hybrid_moe import cpu_engine, machine
from vllm_hybrid_moe.cpu_engine.memory import GIB, cache_budget


def another_platform():
    return "elsewhere.Platform"


def broken_platform():
    raise ImportError


@pytest.fixture
def probes(monkeypatch):
    from vllm.platforms import builtin_platform_plugins

    monkeypatch.setitem(builtin_platform_plugins, "cuda", lambda: None)
    return builtin_platform_plugins


def test_it_steps_in_when_nothing_else_can(probes, monkeypatch):
    assert cpu_engine.detect() == cpu_engine.PLATFORM
    monkeypatch.setitem(probes, "rocm", broken_platform)
    assert cpu_engine.detect() == cpu_engine.PLATFORM


def test_it_yields_to_a_gpu(probes, monkeypatch):
    monkeypatch.setitem(probes, "cuda", another_platform)
    assert cpu_engine.detect() is None


def test_it_yields_to_a_cpu_build(probes, monkeypatch):
    monkeypatch.setattr("vllm.platforms.vllm_version_matches_substr", "0.35.0+cpu".__contains__)
    assert cpu_engine.detect() is None


@pytest.mark.parametrize(
    ("entry", "expected"), [("sys:getdefaultencoding", None), ("gone:x", cpu_engine.PLATFORM)]
)
def test_it_yields_to_another_plugin_that_answers(probes, monkeypatch, entry, expected):
    installed = cpu_engine.entry_points(group="vllm.platform_plugins")
    other = EntryPoint("other", entry, "vllm.platform_plugins")
    monkeypatch.setattr(cpu_engine, "entry_points", lambda group: [*installed, other])
    assert cpu_engine.detect() == expected


def test_it_stays_out_of_a_vllm_whose_probes_have_moved(monkeypatch):
    monkeypatch.delattr("vllm.platforms.builtin_platform_plugins")
    assert cpu_engine.detect() is None


def test_it_stays_out_of_a_vllm_whose_platform_has_moved(probes, monkeypatch):
    monkeypatch.delitem(sys.modules, f"{cpu_engine.__name__}.platform", raising=False)
    monkeypatch.setitem(sys.modules, "vllm.platforms.cpu", None)
    assert cpu_engine.detect() is None


def test_a_gpu_with_no_working_driver_is_found_on_the_bus(tmp_path, monkeypatch):
    devices = {
        "gpu": ("0x10de", "0x030200"),
        "its-audio": ("0x10de", "0x040300"),
        "console": ("0x1a03", "0x030000"),
    }
    for name, (vendor, kind) in devices.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(vendor + "\n")
        (tmp_path / name / "class").write_text(kind + "\n")
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    assert machine.nvidia_gpus() == ["gpu"]


def test_the_kv_cache_leaves_room_for_the_weights():
    memory = 64 * GIB
    assert cache_budget(memory, GIB, 1) == pytest.approx(0.3 * memory)
    assert cache_budget(memory, 25 * GIB, 2) == 11 * GIB // 2
    # Experts that exceed the RAM stream from disk, and a small cache must still exist.
    assert cache_budget(memory, 100 * GIB, 1) == pytest.approx(0.02 * memory)
