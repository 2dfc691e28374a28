"""The table of launch settings, the stored override, and the search."""

from dataclasses import replace

import pytest

from support.kernels import DEVICES
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import TRELLIS
from vllm_hybrid_moe.triton_kernels import settings, tuning
from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED, recording
from vllm_hybrid_moe.triton_kernels.settings import GENERATIONS, Tiling

TINY = tuning.Workload(hidden=128, intermediate=128, experts=1, top_k=1, recipe=(3, 0))


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(("capability", "row"), [((8, 7), 86), ((10, 3), 100), ((12, 1), 120)])
def test_an_unlisted_gpu_takes_its_generations_row(capability, row):
    assert settings.table_settings(capability) is GENERATIONS[row]


def test_an_old_gpu_is_refused():
    with pytest.raises(HybridMoEError, match=r"this GPU has 7\.5"):
        settings.table_settings((7, 5))


def test_an_override_belongs_to_one_gpu_model(own_cache):
    tuned = replace(GENERATIONS[89], decode_down=Tiling(16, 8, 64), grouped_above=0.5)
    assert settings.store_override("NVIDIA L4/PCIe", tuned).is_relative_to(own_cache)
    assert settings.load_override("NVIDIA L4/PCIe") == tuned
    assert settings.load_override("NVIDIA L40") is None


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"tile_tokens": 8}', '{"decode_down": 3}', '{"a": 1}']
)
def test_a_damaged_override_is_named(own_cache, text):
    settings.store_override("L4", GENERATIONS[89]).write_text(text)
    with pytest.raises(HybridMoEError, match=r"L4.*Delete the file"):
        settings.load_override("L4")


def test_every_choice_is_a_valid_setting():
    choices = tuning.DECODE_CHOICES | tuning.ROW_DECODE_CHOICES | tuning.GROUPED_CHOICES
    for field, values in choices.items():
        assert len({replace(GENERATIONS[80], **{field: value}) for value in values}) > 1


def programs(run):
    """A cost that needs no clock."""
    with recording() as launches:
        run()
    return sum(launch.grid[0] * launch.grid[1] for launch in launches)


@pytest.mark.parametrize("device", DEVICES)
def test_the_search_keeps_the_cheapest_choice(device):
    start = replace(settings.INTERPRETER, decode_down=Tiling(64, 4, 16))
    choices = {"decode_down": [Tiling(128, 4, 16), Tiling(32, 4, 16)]}
    best, (before, after) = tuning.Bench(TINY, device, programs).descend(start, choices, 1, False)
    assert best == replace(start, decode_down=Tiling(128, 4, 16))
    assert before - after == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("grouped", "field", "value"),
    [(False, "decode_down_rows", Tiling(128, 2, 16)), (True, "run", 8)],
)
def test_the_trellis_gives_one_answer_with_either_setting(device, grouped, field, value):
    costs = iter([2, 1])
    bench = tuning.Bench(replace(TINY, recipe=TRELLIS), device, lambda run: next(costs))
    best, _ = bench.descend(settings.INTERPRETER, {field: [value]}, 1, grouped)
    assert getattr(best, field) == value


@pytest.mark.parametrize("device", DEVICES)
def test_the_break_even_is_the_last_load_that_decode_wins(device):
    bench = tuning.Bench(replace(TINY, experts=8), device, programs)
    costs = iter([1, 3, 2, 3, 4, 3])
    bench.timer = lambda run: next(costs)
    assert bench.break_even(settings.INTERPRETER) == tuning.BREAK_EVEN_LOADS[1]


@pytest.mark.skipif(not INTERPRETED, reason="there is a GPU")
def test_tuning_without_a_gpu_is_refused():
    with pytest.raises(HybridMoEError, match="needs a CUDA device"):
        tuning.retune()


@pytest.mark.gpu
@pytest.mark.slow
def test_tuning_stores_what_later_starts_use(own_cache):
    tuned = tuning.retune(tuning.Workload(hidden=1024, intermediate=512))
    assert settings.settings_for("cuda") == tuned.settings
