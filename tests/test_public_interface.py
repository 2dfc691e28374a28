"""All that a release has offered to users. Add to these lists, and take nothing away."""

import inspect
import json
import os
import shutil
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from importlib.metadata import distribution
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from prometheus_client import REGISTRY
from safetensors import safe_open
from safetensors.numpy import save_file

from support.models import tiny_model
from support.text import byte_tokenizer, made_up_lines
from vllm_hybrid_moe.adapters.transformers import from_pretrained
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.config import Budget, Recipe, RowRecipe, Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.experts import open_experts
from vllm_hybrid_moe.moe.gpu import cuda
from vllm_hybrid_moe.moe.monitor import RoutingMonitor
from vllm_hybrid_moe.moe.trace import Tracer
from vllm_hybrid_moe.native.ggml import ggml

GIB = 2**30
SIZES = {"0": Budget(), "25%": Budget(share=0.25), "2GB": Budget(2 * 10**9)}
SIZES |= dict.fromkeys(("2GiB", "2G", "2048 mib", 2 * GIB), Budget(2 * GIB))
RECIPES = {f"{base}+{rest}": Recipe(base, rest) for base in (2, 3, 4) for rest in range(4)}
RECIPES |= {"2bit": RowRecipe(2), "4.5bit": RowRecipe(4.5), "6bit": RowRecipe(6)}
# The default, the other words, and what other values mean.
SETTINGS = {
    "critical": ("auto", ["all"], {0: 0, "2": 2}),
    "width": ("auto", ["full", "tiers"], {}),
    "quality": ("balanced", ["best", "fast"], {}),
    "recipe": ("auto", ["source", "paper", "exact"], RECIPES),
    "host_budget": ("auto", [], SIZES),
    "device_budget": ("auto", [], SIZES),
    "stream_from": ("auto", ["never"], {1: 1}),
    "pool": ("auto", ["ray", "local"], {}),
    "units": ("auto", [], {1: 1}),
    "remote_units": (0, [], {2: 2}),
    "threads": ("auto", [], {1: 1}),
    "dense": ("auto", ["source"], {}),
    "routing_file": (None, [], {"/Counts": Path("/Counts")}),
    "trace_file": (None, [], {"/Trace": Path("/Trace")}),
    "token_averaged": (False, [], {True: True, "true": True}),
}

# A flag's default, and what each value means. None stands for no value.
SWITCH = False, {None: True}
COUNT = None, {"3": 3}
NUMBER = None, {"0.5": 0.5}
PATH = None, {"~/a": Path.home() / "a"}
TEXT = None, {"a/b": "a/b"}
SET = [], {"critical=2": ["critical=2"]}
MEMORY = dict.fromkeys(("24", "24GB", "24 GiB", "24g", "24576MB"), 24 * GIB)
SPEED = dict.fromkeys(("80", "80GB/s", "80 GMAC/s", "0.08T"), 80e9)
TFLOPS = dict.fromkeys(("4", "4 TFLOPS", "4000gflop/s"), 2e12)
SHAPES = ["granite", "qwen3-30b", "deepseek-v3", "mixtral", "gpt-oss"]
# By the shortest form of each command.
FLAGS = {
    "plan MODEL": {
        "--max-model-len": COUNT,
        "--split": (None, {"tensor": "tensor", "pipeline": "pipeline"}),
        "--set": SET,
        "--routing": PATH,
        "--record": PATH,
        "--read-bits": (None, {"2.3": 2.3}),
        "--gpu-memory": (None, MEMORY | {"0": 0, "none": 0}),
        "--gpus": COUNT,
        "--ram": (None, MEMORY),
        "--bandwidth": (None, SPEED),
        "--cores": COUNT,
        "--int8-peak": (None, SPEED),
        "--numa-nodes": COUNT,
        "--gpu-bandwidth": (None, SPEED),
        "--gpu-tflops": (82.5e12, TFLOPS),
        "--link": (25e9, SPEED),
        "--disk": (3e9, SPEED),
        "--config": TEXT,
        "--revision": TEXT,
        "--near-devices": (0, {"3": 3}),
        "--near-memory": (512 * GIB, MEMORY),
        "--near-bandwidth": (512e9, SPEED),
        "--near-tflops": (1e12, TFLOPS),
    },
    "prepare MODEL -o DIR": {
        "--output": (Path("DIR"), PATH[1]),
        "--config": TEXT,
        "--revision": TEXT,
        "--no-calibration": SWITCH,
        "--calibration": PATH,
        "--recipe": ("auto", {"2.5+2": "2.5+2"}),
        "--stored-bits": (None, {"3.5": 3.5}),
        "--quick": SWITCH,
        "--windows": COUNT,
        "--workers": COUNT,
    },
    "tune DIR": {
        "--calibration": PATH,
        "--routing": PATH,
        "--reference": TEXT,
        "--revision": TEXT,
        "--read-bits": NUMBER,
        "--max-kl": NUMBER,
        "--prefill-latency": NUMBER,
        "--decode-latency": NUMBER,
        "--machine": ("this", {"this": "this", "paper": "paper"}),
    },
    "eval MODEL": {
        "--text": PATH,
        "--gsm8k": PATH,
        "--tool-calls": SWITCH,
        "--windows": (4, {"3": 3}),
        "--window": (512, {"3": 3}),
        "--phase": (None, {"decode": "decode", "prefill": "prefill"}),
        "--reference": TEXT,
        "--revision": TEXT,
        "--set": SET,
    },
    "inspect PATH": {},
    "bench": {
        "--llama-cpp": ([], {"a": [Path("a")]}),
        "--kt-kernel": PATH,
        "--gguf": PATH,
        "--shapes": (SHAPES[:3], {" ".join(SHAPES): SHAPES}),
        "--tokens": ([1, 8, 512], {"2 3": [2, 3]}),
        "--repack": ("both", {"both": "both", "on": "on", "off": "off"}),
        "--threads": (Settings().thread_count(), {"3": 3}),
        "--turns": (5, {"3": 3}),
        "--plot": PATH,
        "--retune": SWITCH,
    },
    "doctor": {},
    "cache": {},
    "cache list NAME": {"--unused-for": NUMBER, "--unfinished": SWITCH},
    "cache prune NAME OTHER -y": {"--all": SWITCH, "--yes": (True, {None: True})},
}

POINT = "kl read_bits mean_critical prefill_read_bits prefill_mean_critical theta alpha omega"
TUNED = f"{POINT} tiers_read_bits drift_limit"
MACHINE = "--gpu-memory 24 --ram 64 --cores 4 --bandwidth 80"
BENCH = "cpu instruction_set threads rows.contender"
# A dot leads into an object, or into the objects of a list.
JSON_KEYS = {
    f"plan {{source}} {MACHINE}": """
        model recipe pack_bytes source_bytes conversion_seconds max_model_len gpu.dense gpu.kv
        gpu.working gpu.bases ram.experts ram.dense ram.engine ram_for_full_context streamed_bytes
        simulated.decode.1 simulated.decode.4 simulated.prefill.1024 simulated.prefill.8192
        simulated.hit_rate simulated.stream_from routing advice command""",
    "prepare {source} -o plain --no-calibration": "recipe stored_bits expert_bytes dense_bytes",
    "tune {prepared} --decode-latency 5": f"""
        {TUNED} estimator_miss prefill_latency decode_latency sigma eta knee""",
    "eval {source} --text {text} --windows 1 --window 16 --gsm8k {problems}": """
        kl ppl reference_ppl top1 mean_critical stored_bits read_bits window_kl phase
        accuracy reference_accuracy accuracy_difference accuracy_interval""",
    "eval {source} --tool-calls": """
        tool_prompts well_formed reference_well_formed well_formed_difference well_formed_interval
        same_answer assistant_kl""",
    "inspect {prepared}": """
        path format_version source identity recipe fingerprint experts hidden intermediate code
        mathematics bytes base_bits stored_bits checksums
        layers.layer layers.experts layers.code layers.mathematics layers.base_bits
        layers.stored_bits levels.best.read_bits levels.balanced.kl levels.fast.kl""",
    "bench --shapes granite --tokens 1 --turns 1": f"""
        {BENCH} rows.shape rows.tokens rows.ms rows.of_bandwidth rows.of_int8_peak
        rows.bandwidth_gb_s rows.int8_peak_gmac_s""",
    "bench {source} --turns 1": f"""
        {BENCH} rows.work rows.tokens_s rows.first_token_p50_ms rows.first_token_p99_ms
        rows.between_tokens_p50_ms rows.between_tokens_p99_ms""",
    "doctor": """
        vllm_hybrid_moe python vllm torch triton ray transformers gguf plugins cpu cores cpu_quota
        numa_nodes memory_gib huge_pages lock_limit_mib cache cache_free_gb gpus instruction_set
        bandwidth_gb_s int8_peak_gmac_s device kernels hand_off decode_error graph_replay_error
        batch_error streamed_batch_error mxfp4_decode_error mxfp4_graph_replay_error
        mxfp4_batch_error mxfp4_streamed_batch_error passed cures""",
}
CACHE_KEYS = "folder entries.name entries.kind entries.bytes entries.last_used entries.state"
PREPARED_KEYS = {
    "profile.json": """
        format pack theta alpha beta omega block_factors precision_weights width_weights
        frequencies drift_limit tiers note""",
    "report.json": "layers.layer layers.kl layers.beta "
    + " ".join(f"chosen.{key} frontier.{key}" for key in POINT.split()),
}
TRACE_KEYS = "ph name pid tid ts dur args.name args.tokens"

# After "vllm:hybrid_moe_". Each also has the label model_name.
PHASES, UNIT = [{"phase": "prefill"}, {"phase": "decode"}], [{"worker": "0", "unit": "0"}]
METRICS = {
    "tokens_total": PHASES,
    "critical_experts_total": PHASES,
    "read_bytes_total": [{}],
    "pool_read_bytes_total": [{}],
    "cache_lookups_total": [{"cache": "device"}, {"cache": "host"}],
    "cache_hits_total": [{"cache": "device"}, {"cache": "host"}],
    "streamed_bytes_total": [{"to": "device"}, {"to": "host"}],
    "pool_busy_seconds_total": UNIT,
    "pool_wait_seconds_total": [{"worker": "0"}],
    "unit_restarts_total": UNIT,
    "routing_drift": [{}],
    "level_read_bits": [{"level": "best"}],
    "level_kl": [{"level": "best"}],
}

# Users' caches are found by these. The models are those of `fixed_checkpoint`.
PACK_NAMES = {
    "mixtral": "mixtral-5a8c46979db20fce-3+2.gguf",
    "gpt_oss": "gpt_oss-1d3c8e5f34b2feab-3+2.gguf",
}


def run(command, **paths):
    with redirect_stdout(StringIO()) as output:
        main([*(word.format(**paths) for word in command.split()), "--json"])
    return json.loads(output.getvalue())


def keys_of(value):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    if isinstance(value, dict):
        return {*value, *(f"{key}.{inner}" for key in value for inner in keys_of(value[key]))}
    return set()


def assert_has_keys(value, keys):
    assert set(keys.split()) - keys_of(value) == set()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("interface")
    paths = {name: root / name for name in ("source", "prepared", "text", "problems")}
    sizes = {"num_hidden_layers": 1, "num_experts": 4, "max_position_embeddings": 8192}
    tiny_model(paths["source"], "qwen3_moe", **sizes)
    byte_tokenizer().save_pretrained(paths["source"])
    paths["text"].write_text("\n".join(made_up_lines(80)), encoding="utf-8")
    paths["problems"].write_text('{"question": "1+1?", "answer": "#### 2"}\n' * 2)
    command = "prepare {source} -o {prepared} --calibration {text} --windows 8 --workers 1 --quick"
    return SimpleNamespace(paths=paths, prepare_output=run(command, **paths), **paths)


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name):
    default, words, meanings = SETTINGS[name]
    assert getattr(Settings.from_additional_config({}), name) == default
    words = {word: word for word in [default, *words] if word is not None}
    for typed, meant in (words | meanings).items():
        assert (
            getattr(Settings.from_additional_config({"hybrid_moe": {name: typed}}), name) == meant
        )


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, monkeypatch):
    given = []
    module = import_module(f"vllm_hybrid_moe.cli.{command.split()[0]}")
    monkeypatch.setattr(module, "run", given.append)

    def value_of(flag, *words):
        main([*command.split(), *words])
        return getattr(given.pop(), flag[2:].replace("-", "_"))

    for flag, (default, meanings) in (FLAGS[command] | {"--json": SWITCH}).items():
        assert value_of(flag) == default, flag
        for typed, meant in meanings.items():
            words = (typed or "").split() if isinstance(meant, list | bool) else [typed]
            assert value_of(flag, flag, *words) == meant, flag


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_flags_of_the_program(flag, capsys):
    with pytest.raises(SystemExit) as stop:
        main([flag])
    assert stop.value.code == 0 and capsys.readouterr().out


@pytest.fixture
def little_work(monkeypatch):
    """Small probes, short answers, the emulated device, and no server for `bench`."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for name, value in {
        "capacity.probing.PROBED_BYTES": 2**24,
        "bench.layers.COLD_BYTES": 2**24,
        "calibrate.gsm8k.NEW_TOKENS": 2,
        "calibrate.tool_calls.NEW_TOKENS": 2,
        "bench.serving.running": lambda *_: nullcontext(),
        "bench.serving._arrivals": lambda *_: [0.1, 0.2],
    }.items():
        monkeypatch.setattr(f"vllm_hybrid_moe.{name}", value)


@pytest.mark.parametrize("command", JSON_KEYS, ids=lambda command: command.split()[0])
def test_json_output(command, files, little_work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_has_keys(run(command, **files.paths), JSON_KEYS[command])


def test_a_prepared_folder(files):
    assert_has_keys(files.prepare_output, TUNED)
    assert all((files.prepared / name).exists() for name in ("experts.gguf", "report.png"))
    for name, keys in PREPARED_KEYS.items():
        assert_has_keys(json.loads((files.prepared / name).read_text()), keys)


def test_a_servers_routing_file_and_trace(files, tmp_path):
    folder = shutil.copytree(files.prepared, tmp_path / "prepared")
    counts, trace, tokens = tmp_path / "counts", tmp_path / "trace", 2048
    experts = open_experts(folder, Settings(pool="local", threads=1))
    with experts.pool:
        layer = experts.layer(0, None)
        monitor = RoutingMonitor(experts.pack, [layer], counts)
        tracer = Tracer(trace, experts.pool.channel, 0)
        chosen, gates = (torch.tensor(row).expand(tokens, 2) for row in ([3, 1], [0.6, 0.4]))
        with tracer.step(tokens):
            layer.routed(torch.zeros(tokens, 128), chosen, gates, torch.zeros(tokens).byte())
        monitor.close()
        tracer.close()

    events = json.loads(trace.read_text().rstrip(",\n") + "]")
    assert_has_keys(events, TRACE_KEYS)
    assert {"step", "layer 0"} <= {event["name"] for event in events}
    assert {"worker 0", "steps", "device", "unit 0"} <= {e["args"].get("name") for e in events}
    with safe_open(counts, "numpy") as file:
        facts = {"kind": "hybrid-moe routing counts 1", "pack": experts.pack.fingerprint}
        assert file.metadata().items() >= facts.items()
        couples = file.get_tensor("0")
    assert (couples.dtype, couples.shape, couples[3, 1]) == (np.int64, (4, 4), tokens)
    assert_has_keys(run("tune {folder} --routing {counts}", folder=folder, counts=counts), TUNED)


def test_the_routing_that_plan_records(files, tmp_path):
    command, path = f"plan {{source}} {MACHINE} --routing {{path}}", tmp_path / "routing"
    recorded = run(command + " --record {text}", path=path, **files.paths)
    with safe_open(path, "numpy") as file:
        for name, kind in (("experts", np.int32), ("gates", np.float32)):
            tensor = file.get_tensor(name)
            assert (tensor.dtype, tensor.shape) == (kind, (1024, 1, 2))
    assert run(command, path=path, **files.paths)["simulated"] == recorded["simulated"]


def test_metrics(monkeypatch):
    from vllm_hybrid_moe.plugin.metrics import Metrics

    # So that the process's registry ends as it began.
    for table in ("_collector_to_names", "_names_to_collectors"):
        monkeypatch.setattr(REGISTRY, table, {})
    routing = (
        "layers prefill_tokens decode_tokens prefill_critical decode_critical bytes_read drift"
    )
    reading = {
        "routing": dict.fromkeys(routing.split(), 1) | {"bytes_read": 4},
        "levels": {"best": {"read_bits": 1, "kl": 1}},
        "unread_bytes": 3,
        "pool_unread_bytes": 3,
        "caches": {"device": (1, 1, 1), "host": (1, 1, 1)},
        "units": [{"busy_ns": 1e9, "waited_ns": 1e9, "restarts": 1}],
    }
    Metrics("m").publish([reading])
    for name, series in METRICS.items():
        for labels in series:
            value = REGISTRY.get_sample_value(
                f"vllm:hybrid_moe_{name}", labels | {"model_name": "m"}
            )
            assert value == 1, (name, labels)


def test_imports(files):
    parameters = inspect.signature(from_pretrained).parameters
    assert list(parameters)[:2] == ["model", "dtype"]
    assert parameters["dtype"].default == torch.float32
    model = from_pretrained(files.prepared, torch.bfloat16, critical=1, threads=1)
    assert model(torch.tensor([[3, 4]])).logits.dtype == torch.bfloat16
    assert issubclass(HybridMoEError, RuntimeError)


def test_the_names_that_users_list_in_vllm_plugins():
    names = {(point.group, point.name) for point in distribution("vllm-hybrid-moe").entry_points}
    assert ("vllm.general_plugins", "hybrid_moe") in names
    assert ("vllm.platform_plugins", "hybrid_moe_host") in names


def test_the_variables_that_place_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "HYBRID_MOE_CACHE"):
        monkeypatch.delenv(name, raising=False)
    assert run("cache")["folder"] == f"{tmp_path}/.cache/hybrid-moe"
    monkeypatch.setenv("XDG_CACHE_HOME", "~/x")
    assert run("cache")["folder"] == f"{tmp_path}/x/hybrid-moe"
    monkeypatch.setenv("HYBRID_MOE_CACHE", "~/packs")
    assert run("cache")["folder"] == f"{tmp_path}/packs"


def test_the_variable_that_picks_the_kernels(files, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_ISA", "Scalar")
    with open_experts(files.prepared, Settings(pool="local", threads=1)).pool as pool:
        assert pool.instruction_set == "scalar"


def test_the_variable_that_finds_ggml(tmp_path, monkeypatch):
    (tmp_path / "libggml-base.so").touch()
    monkeypatch.setenv("HYBRID_MOE_GGML", str(tmp_path))
    ggml.cache_clear()
    with pytest.raises(HybridMoEError, match=f"{tmp_path}/libggml-base.so"):
        ggml()


@pytest.mark.parametrize("value", ["auto", "memory", "function"])
def test_the_variable_that_picks_the_hand_off(value, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_HANDOFF", value)
    for name in ("torch", "Driver", "connect"):
        monkeypatch.setattr(cuda, name, MagicMock())
    cuda.CudaDevice().connect(MagicMock())
    assert value in cuda.connect.call_args.args and value in cuda.HANDOFFS


def test_the_variable_that_names_a_ray_cluster(files, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "cluster.invalid:1")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", init := MagicMock(side_effect=ConnectionError))
    with pytest.raises(HybridMoEError, match="RAY_ADDRESS"):
        open_experts(files.prepared, Settings(pool="ray", threads=1))
    assert init.call_args.args == ("cluster.invalid:1",)


def fixed_checkpoint(folder, family):
    """Its bytes and its time are the same with any torch and Transformers."""
    shapes = {"model.norm.weight": (128,)}
    experts = "model.layers.0.mlp.experts"
    shapes |= {f"{experts}.gate_up_proj": (2, 256, 128), f"{experts}.down_proj": (2, 128, 128)}
    if family == "gpt_oss":
        shapes[f"{experts}.gate_up_proj"] = 2, 128, 256
        shapes |= {f"{experts}.gate_up_proj_bias": (2, 256), f"{experts}.down_proj_bias": (2, 128)}
    config = {
        "model_type": family,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    values = np.arange(-3, 4, dtype=np.float32)
    file = folder / "model.safetensors"
    save_file({name: np.resize(values, shape) for name, shape in shapes.items()}, file)
    os.utime(file, ns=(10**18, 10**18))
    return folder


@pytest.mark.parametrize("family", PACK_NAMES)
def test_a_cached_pack_keeps_its_name(family, tmp_path, empty_cache):
    model = fixed_checkpoint(tmp_path / family, family)
    with open_experts(model, Settings.parse({"recipe": "3+2", "threads": 1})).pool:
        listing = run("cache")
    assert [entry["name"] for entry in listing["entries"]] == [PACK_NAMES[family]]
    assert_has_keys(listing, CACHE_KEYS)
