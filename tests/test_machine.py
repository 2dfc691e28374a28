import pytest

from vllm_hybrid_moe import machine


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "1000000"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    assert (machine.usable_cores(), machine.total_memory()) == (1, 1000000)


def test_cores_are_found_by_node_within_the_affinity_mask(tmp_path, monkeypatch):
    for cpu in range(8):
        (folder := tmp_path / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}")
        (folder.parent / f"node{cpu % 2}").mkdir()
    monkeypatch.setattr(machine, "SYSTEM", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: {1, 2, 4, 5, 6})
    assert machine.physical_cores() == [(0, (2, 6)), (0, (4,)), (1, (1, 5))]
