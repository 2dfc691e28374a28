"""Runs each case in a fork of this process, which imports vLLM once."""

# ruff: noqa: E402
import faulthandler
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

from support.pretended_gpu.card import Card
from support.pretended_gpu.platform import pretend

pretend()

from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from support.pretended_gpu import weightless, worker
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.moe.gpu.emulated import EmulatedDevice
from vllm_hybrid_moe.moe.gpu.workspace import Workspace
from vllm_hybrid_moe.plugin import configuration, description, fitting, loading, preflight
from vllm_hybrid_moe.plugin import worker as hybrid_worker
from vllm_hybrid_moe.plugin.cards import cards_for, is_late

# An executor waits for ever for a worker whose output thread has died.
CASE_SECONDS = 600
SLOW_IMPORTS = "vllm.v1.attention.backends.flashinfer", "tilelang", "vllm_hybrid_moe.plugin.metrics"
DEFAULTS = {
    "moe_backend": "hybrid",
    "worker_cls": f"{worker.__name__}.Worker",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "compilation_config": {"mode": 0},
}


def after(owner, name, then):
    original = getattr(owner, name)

    def both(*args):
        result = original(*args)
        then(*args)
        return result

    setattr(owner, name, both)


def charge(workspace, budget):
    worker.events.append(("reserve", None))
    worker.card.allocate(workspace.cache.nbytes)


def place_experts(has_weights):
    """With weights they are real, on the emulated device. The card is charged for their cache."""
    allocate_flags = loading.allocate_flags
    loading.allocate_flags = lambda tokens, _: allocate_flags(tokens, "cpu")
    after(Workspace if has_weights else weightless.Workspace, "reserve", charge)
    after(hybrid_worker, "require_sound", lambda _: worker.events.append(("self-test", None)))
    configuration.CudaDevice = EmulatedDevice
    if not has_weights:
        loading._attach_experts = weightless.attach_experts
        preflight.open_pack = preflight.choose_rules = hybrid_worker.Observer = MagicMock()


def start(report, card=(), environment=(), settings=(), builder=False, fetched=True, **arguments):
    os.environ.update(environment)
    worker.card = Card(**dict(card))
    worker.card.install()
    place_experts(bool(Checkpoint(arguments["model"]).source.expert_weights))
    if not builder:  # This process is pretending already, and another takes ten seconds to start.
        description._ask_once = lambda _, request: description.in_this_process(request)
    if not fetched:
        fitting.has_weights = lambda *_: False
    after(preflight, "open_pack", lambda *_: report.update(converted=True))

    settings = {"hybrid_moe": {"pool": "local", "threads": 1, **dict(settings)}}
    args = EngineArgs(**DEFAULTS | arguments, additional_config=settings)
    config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    report["expected"] = fitting.devices_for(config).each.size
    if is_late(args):  # It starts no engine.
        return
    model, card = fitting.described(config), cards_for(config.parallel_config)[0]
    if gpu := fitting.footprint_of(config, model, card):
        report["estimate"] = {**gpu.needs._asdict(), "experts": gpu.spare}

    engine = object.__new__(EngineCore)
    engine.model_executor = executor = Executor.get_class(config)(config)
    try:
        engine._initialize_kv_caches(config)
        report["workers"] = executor.collective_rpc("report")
    finally:
        if config.parallel_config.world_size > 1:
            executor.shutdown()
    report["context"] = config.model_config.max_model_len
    report["batch"] = config.scheduler_config.max_num_batched_tokens
    report["captured"] = config.compilation_config.max_prefill_cudagraph_capture_tokens


def main(cases, folder, start=start):
    for name in SLOW_IMPORTS:
        with suppress(ImportError):
            import_module(name)
    for number, case in enumerate(cases.values()):
        (folder / f"{number}.json").write_text(json.dumps({"error": "The engine was killed."}))
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        with (folder / f"{number}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        faulthandler.enable()
        signal.alarm(CASE_SECONDS)
        report = {"converted": False}
        try:
            start(report, **case)
        except Exception:
            report["error"] = traceback.format_exc()
        (folder / f"{number}.json").write_text(json.dumps(report, default=int))
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
