import pytest

from vllm_hybrid_moe.cpu_engine.native.processor import Processor
from vllm_hybrid_moe.native.library import instruction_sets
from vllm_hybrid_moe.native.team import shared_team


@pytest.fixture(params=list(instruction_sets()))
def on(request, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_ISA", request.param)
    return Processor(shared_team(2))
