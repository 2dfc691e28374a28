"""Codes, the file around them, and what a damaged file gets."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support.layers import (
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    generator,
    quantise_layer,
    random_coded_layer,
    random_experts,
    random_layer,
    relative_error,
)
from vllm_hybrid_moe.checkpoint.files import Files
from vllm_hybrid_moe.checkpoint.gguf_header import read_header
from vllm_hybrid_moe.cli import main
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import MXFP4, PAPER
from vllm_hybrid_moe.formats.tiles import pack_codes, unpack_codes
from vllm_hybrid_moe.layout import SWIGLU
from vllm_hybrid_moe.pack import container
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import write_pack

ORIGIN = Origin("some/model", "0123", "mixed")
# The RMS error of the best uniform quantiser of a unit Gaussian (Max, 1960), by bits.
BEST_UNIFORM = {2: 0.3447, 3: 0.1935, 4: 0.1074, 5: 0.0591}


@pytest.fixture(scope="module")
def layers():
    return {3: random_layer(3, 200, 300), 7: random_layer(3, 200, 300, bits=(2, 0), seed=1)}


@pytest.fixture
def path(tmp_path, layers):
    write_pack(tmp_path / "experts.gguf", ORIGIN, layers)
    return tmp_path / "experts.gguf"


@pytest.mark.parametrize("bits", range(1, 5))
def test_codes_survive_packing(bits):
    codes = torch.randint(2**bits, (64, 256), generator=generator(bits), dtype=torch.uint8)
    packed = pack_codes(codes, bits)
    assert len(packed) == codes.numel() * bits // 8
    assert torch.equal(unpack_codes(packed, bits, 64, 256), codes)


@pytest.mark.parametrize(("base", "residual"), [(2, 2), (3, 2), (2, 1)])
def test_one_code_is_nearly_the_best_grid_at_both_precisions(base, residual):
    (expert,) = random_experts(1, 256, 256)
    layer = quantise_layer([expert], LayerShape.uniform(1, 256, 256, (base, residual)))
    for precise, bits in ((False, base), (True, base + residual)):
        for stored, exact in zip(layer.dequantise(0, precise), expert, strict=True):
            assert relative_error(stored.flatten(), exact.flatten()) < 1.12 * BEST_UNIFORM[bits]


def test_a_pack_reads_back_as_it_was_written(path, layers):
    pack = Pack(path)
    pack.verify()
    assert (pack.origin, list(pack.layers)) == (ORIGIN, [3, 7])
    for index, layer in layers.items():
        assert np.array_equal(pack.layers[index].shape.bits, layer.shape.bits)
        assert torch.equal(pack.layers[index].input_scale, layer.input_scale)
        assert all(map(torch.equal, pack.layers[index].planes, layer.planes))
    assert list(path.parent.iterdir()) == [path]


def test_gguf_dump_lists_it(path):
    listing = subprocess.check_output(
        [Path(sys.executable).with_name("gguf-dump"), path], text=True
    )
    assert all(word in listing for word in ("format_version", "some/model", "blk.7.residual"))


def test_inspect(path, capsys):
    main(["inspect", str(path.parent), "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert (facts["source"], facts["experts"], facts["checksums"]) == ("some/model", 3, "ok")
    padding = 256 * 384 / (200 * 300)
    assert facts["layers"][1]["stored_bits"] == pytest.approx((2 + 8 / 128) * padding)
    main(["inspect", str(path)])
    assert "some/model" in capsys.readouterr().out


def test_a_flipped_weight_is_found_and_named(path):
    pack = Pack(path)
    data = bytearray(path.read_bytes())
    data[pack.layers[7].expert_bytes(0, 2).data_ptr() - pack.data.ctypes.data + 5] ^= 1
    path.write_bytes(data)
    with pytest.raises(SystemExit, match=r"damaged: expert 2 of blk\.7"):
        main(["inspect", str(path)])


def test_a_newer_format_asks_for_an_upgrade(tmp_path, layers, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 2)
        write_pack(tmp_path / "new.gguf", ORIGIN, layers)
    with pytest.raises(HybridMoEError, match=r"has format 2.*Upgrade"):
        Pack(tmp_path / "new.gguf")


@pytest.mark.parametrize("length", [0, 3, 30, 500, 5000, -4096])
def test_truncation_anywhere(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(HybridMoEError, match="damaged"):
        Pack(path)


@pytest.fixture
def biased(tmp_path):
    kinds = {
        0: (MXFP4, "gpt-oss"),
        1: (PAPER, "gelu"),
        2: (WEIGHT_FORMATS["int4-32-bf16"], "ungated"),
    }
    layers = {
        index: random_coded_layer(code, 2, 100, 100, activation_spec=ACTIVATION_SPECS[name])
        for index, (code, name) in kinds.items()
    }
    layers[3] = random_layer(2, 100, 100)
    write_pack(tmp_path / "experts.gguf", ORIGIN, layers)
    return tmp_path / "experts.gguf"


def test_inspect_gives_the_code_and_the_mathematics(biased, capsys):
    main(["inspect", str(biased), "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["code"] == "mxfp4"
    assert facts["mathematics"] == "silu limit=1.0 alpha=1.702 beta=1.0 biased=True"


def test_a_flipped_byte_in_any_tensor_is_named(biased):
    whole = biased.read_bytes()
    tensors = read_header(Files(biased.parent), biased, len(whole)).tensors
    assert len(tensors) == 32
    for tensor in filter(lambda tensor: tensor.size, tensors):
        data = bytearray(whole)
        data[tensor.start + tensor.size // 2] ^= 1
        (path := biased.with_name(f"{tensor.start}.gguf")).write_bytes(data)
        with pytest.raises(HybridMoEError) as caught:
            Pack(path).verify()
        layer, part = tensor.name.rsplit(".", 1)
        words = str(path), f"{layer}.", part
        assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize("size", [2**62, 2**40, 5])
def test_an_absurd_size_is_named(biased, size):
    data = bytearray(biased.read_bytes())
    at = data.index(name := b"blk.1.residual") + len(name) + 4
    data[at : at + 8] = size.to_bytes(8, "little")
    biased.write_bytes(data)
    with pytest.raises(HybridMoEError, match=rf"{biased} is damaged.*blk\.1\.residual"):
        Pack(biased)


@pytest.mark.parametrize(
    ("known", "new"), [(b"blk.0.biases", b"blk.0.offset"), (b"moe.recipe", b"moe.rotate")]
)
def test_an_entry_of_a_newer_release_asks_for_an_upgrade(biased, known, new):
    biased.write_bytes(biased.read_bytes().replace(known, new))
    with pytest.raises(HybridMoEError, match=rf"{biased} has the .*{new[-6:].decode()}.*Upgrade"):
        Pack(biased)


def test_an_activation_of_a_newer_release_asks_for_an_upgrade(tmp_path):
    layer = random_layer(1, 128, 128, activation_spec=SWIGLU._replace(activation=9))
    write_pack(tmp_path / "new.gguf", ORIGIN, {0: layer})
    with pytest.raises(HybridMoEError, match=r"blk\.0\.mathematics.*Upgrade"):
        Pack(tmp_path / "new.gguf")


def test_a_mangled_pack_is_refused_or_harmless_with_little_memory_and_time(biased):
    command = [sys.executable, Path(__file__).with_name("fuzz_reader.py"), biased, "1000", "0"]
    assert int(subprocess.check_output(command)) > 800
