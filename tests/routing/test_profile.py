import codecs
import json
import os
import subprocess
import sys

import pytest

from support import profiles
from support.profiles import FORMAT_1, SHAPES
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.profile import Profile


@pytest.fixture
def load(tmp_path):
    def load(content):
        if not isinstance(content, bytes):
            content = json.dumps(FORMAT_1 | content).encode()
        (tmp_path / "my profile.json").write_bytes(content)
        return Profile.load(tmp_path / "my profile.json")

    return load


def test_format_1_keeps_its_meaning(load, tmp_path):
    profile = load({})
    assert profile.rules()[3] == Rule(0, 0.5, 1.0, False, (0, 0.125), (1, 2, 0.5), (3, 1, 1))
    assert profile.misfit("abc", SHAPES) is None
    profile.save(tmp_path / "again")
    assert json.loads((tmp_path / "again").read_text()) == FORMAT_1


def test_the_tables_are_optional(load):
    keys = "format", "pack", "theta", "alpha", "beta", "omega", "block_factors"
    profile = load(json.dumps({key: FORMAT_1[key] for key in keys}).encode())
    assert profile.rules()[3] == Rule(0, 0.5, 1.0, width_thresholds=(0, 0.125))
    assert profile.misfit("abc", SHAPES) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_profile_as_people_save_it(load, encoding):
    quoted = json.loads(json.dumps(FORMAT_1), parse_int=str, parse_float=" {} ".format)
    retyped = {key.title(): value for key, value in (quoted | {"pack": "ABC"}).items()}
    assert load(json.dumps(retyped, indent=2).replace("\n", "\r\n").encode(encoding)) == load({})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"format": 3, "news": []}, "has format 3.*Upgrade"),
        ({"format": True}, "in format, True"),
        ({"format": 0}, "in format, 0.0 should be 1 or more"),
        ({"theta": float("nan")}, "in theta, nan"),
        ({"alpha": "inf"}, "in alpha, inf"),
        ({"omega": 10**400}, "in omega, inf"),
        ({"beta": {"1": -1}}, r"in beta\[1\], -1"),
        ({"beta": {"1": 1, "1.0": 1}}, "in beta, .* should give each layer once"),
        ({"beta": {"1.5": 1}}, "'1.5' should be a whole"),
        ({"precision_weights": {"3": [1, None]}}, r"in precision_weights\[3\]\[1\], None"),
        ({"theta": "0,5"}, "'0,5' should be a valid number"),
        ({"drift_limit": 7}, "from 0 to 1\\."),
        ({"omaga": 1}, "did you mean omega"),
        ({"Theta": 1}, "'theta' twice"),
        ({"block_factors": {"1": [2, 1]}}, r"block_factors\[1\], .* should ascend"),
        ({"width_weights": {"1": "123"}}, r"width_weights\[1\], '123' should be a list"),
        ({"frequencies": {"1": [0, 0, 0]}}, "should have a value above 0"),
        ({"tiers": {"1": ["HHH", "HxH", "HHH"]}}, r"tiers\[1\], .* should be a square"),
        ({"tiers": {"1": ["HH"]}}, "should be a square"),
        (b'{"format": 1, "pack": "abc"}', "lacks theta"),
        (b"[]", "not an object"),
        (codecs.BOM_UTF8, "not JSON"),
        (b"\x89PNG\r\n", "not JSON"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b"[" + b"[]," * 300_000, "more than 524,288 values", id="many"),
    ],
)
def test_a_bad_profile_is_refused_by_name(load, content, cause):
    with pytest.raises(HybridMoEError, match=f"my profile.json.*{cause}"):
        load(content)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkfifo, "not a plain file"),
        (os.mkdir, "not a plain file"),
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: (path.touch(), os.truncate(path, 2**36)), "larger than 64 MiB"),
    ],
)
def test_what_is_no_profile_is_not_read(tmp_path, make, cause):
    make(tmp_path / "profile.json")
    with pytest.raises(HybridMoEError, match=cause):
        Profile.load(tmp_path / "profile.json")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pack": "xyz"}, "for the pack xyz"),
        ({"beta": {}}, "beta lacks layer 1"),
        ({"beta": {"1": 1, "2": 1, "3": 1}}, "beta has a layer 2"),
        ({"tiers": {"1": ["H"], "3": ["H"]}}, "tiers has 1 entries for layer 1, and not 3"),
        ({"frequencies": {"1": [1, 1, 1]}}, "frequencies lacks layer 3"),
    ],
)
def test_a_profile_for_another_pack_says_how_it_differs(load, change, cause):
    assert cause in load(change).misfit("abc", SHAPES, SHAPES)


def test_a_profile_may_leave_out_a_prediction_layer(load):
    shapes = SHAPES | {4: SHAPES[1]}
    assert load({}).misfit("abc", shapes, range(4)) is None
    assert load({}).misfit("abc", shapes, range(5)) == "beta lacks layer 4"


def test_fuzzed_profiles_work_or_are_refused_within_caps_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", profiles.__name__, tmp_path / "profile.json", "2000"]
    paths = os.pathsep.join(sys.path)
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    worked, refused = map(int, done.stdout.split())
    assert worked > 60 and refused > 1000
