import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_hybrid_moe.config import Budget, Recipe, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.paths import cache_folder


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("critical", "2", 2),
        ("critical", 0, 0),
        ("critical", " ALL", "all"),
        ("recipe", "3 + 2", Recipe(3, 2)),
        ("pool", "Ray", "ray"),
        ("token_averaged", True, True),
        ("token_averaged", " False", False),
        ("device_budget", "12GB", Budget(12 * 10**9)),
        ("device_budget", "12 GiB", Budget(12 * 2**30)),
        ("device_budget", "12g", Budget(12 * 2**30)),
        ("device_budget", "1.5t", Budget(3 * 2**39)),
        ("device_budget", "12.Gi", Budget(12 * 2**30)),
        ("device_budget", "512b", Budget(512)),
        ("device_budget", "0.7k", Budget(717)),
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
        ("threads", 10**9),
        ("threads", 2**32 + 1),
        ("units", 500),
        ("host_budget", "9" * 400),
        ("quality", "good"),
        ("recipe", "5+2"),
        ("recipe", 3),
        ("pool", "remote"),
        ("token_averaged", "auto"),
        ("device_budget", 12),
        ("device_budget", 0.5),
        ("device_budget", "120%"),
        ("device_budget", "-1GB"),
        ("device_budget", "12GB/s"),
        ("device_budget", "12GB or so"),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(key, value):
    with pytest.raises(HybridMoEError, match=re.escape(f"'{key}' cannot be {value!r}. Use ")):
        Settings.parse({key: value})


def test_every_form_of_a_setting_is_offered():
    with pytest.raises(HybridMoEError, match='Use "auto" or "all" or a whole number from 0'):
        Settings.parse({"critical": "most", "threads": "many"})
    with pytest.raises(HybridMoEError, match="Use true or false"):
        Settings.parse({"token_averaged": "perhaps"})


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


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Settings.parse({"trace_file": "~notes.txt"}).trace_file == tmp_path / "~notes.txt"


@pytest.mark.parametrize(
    ("ours", "xdg", "folder"),
    [
        ("", "", "/home/me/.cache/hybrid-moe"),
        ("", "~/x", "/home/me/x/hybrid-moe"),
        ("", "relative", "relative/hybrid-moe"),
        ("~/packs", "/x", "/home/me/packs"),
    ],
)
def test_the_cache_folder(monkeypatch, ours, xdg, folder):
    for name, value in (("HOME", "/home/me"), ("HYBRID_MOE_CACHE", ours), ("XDG_CACHE_HOME", xdg)):
        monkeypatch.setenv(name, value)
    assert cache_folder() == Path(folder)


def test_the_core_needs_no_pydantic():
    program = (
        "import sys; sys.modules.update(pydantic=None, pydantic_core=None);"
        "import vllm_hybrid_moe.bench.device, vllm_hybrid_moe.moe.experts as experts;"
        "experts.Settings(threads=1)"
    )
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
