import re

import pytest

from vllm_hybrid_moe.config import Budget, Recipe, Settings
from vllm_hybrid_moe.errors import HybridMoEError


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("critical", "2", 2),
        ("critical", 0, 0),
        ("critical", " ALL", "all"),
        ("recipe", "3 + 2", Recipe(3, 2)),
        ("pool", "Ray", "ray"),
        ("device_budget", "12GB", Budget(12 * 10**9)),
        ("device_budget", "12 GiB", Budget(12 * 2**30)),
        ("device_budget", "12g", Budget(12 * 2**30)),
        ("device_budget", "1.5t", Budget(3 * 2**39)),
        ("device_budget", 0, Budget()),
        ("device_budget", 2**30, Budget(2**30)),
        ("host_budget", "25 %", Budget(share=0.25)),
    ],
)
def test_values_as_people_type_them(key, typed, meant):
    assert getattr(Settings.parse({key.upper().replace("_", "-"): typed}), key) == meant


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("critical", -1),
        ("critical", 2.5),
        ("critical", True),
        ("critical", None),
        ("threads", 0),
        ("recipe", "5+2"),
        ("recipe", 3),
        ("pool", "remote"),
        ("device_budget", 12),
        ("device_budget", 0.5),
        ("device_budget", "120%"),
        ("device_budget", "-1GB"),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(key, value):
    with pytest.raises(HybridMoEError, match=re.escape(f"'{key}' cannot be {value!r}. Use ")):
        Settings.parse({key: value})


@pytest.mark.parametrize("config", [{"hybrid-moe": {}}, {"hybridmoe": {}}, {"critical": 2}])
def test_settings_in_the_wrong_place_are_not_ignored(config):
    with pytest.raises(HybridMoEError, match='go under "hybrid_moe"'):
        Settings.from_additional_config(config)


def test_other_plugins_keys_are_left_alone():
    config = {"ascend_scheduler": 1, "hybrid_moe": {"threads": 3}}
    assert Settings.from_additional_config(config).thread_count() == 3


def test_a_path_keeps_its_case_and_spaces_and_loses_its_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = Settings.parse({"trace_file": " ~/My Trace.json "})
    assert settings.trace_file == tmp_path / "My Trace.json"
    for bad in ("~/no folder/counts", "~", "", None, True, "~nobody-at-all/counts"):
        with pytest.raises(HybridMoEError, match="a file in a folder that exists"):
            Settings.parse({"routing_file": bad})
