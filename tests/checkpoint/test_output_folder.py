"""What `prepare` may remove from the folder that it is given, and paths as users write them."""

import inspect
import os
import shutil

import pytest

from vllm_hybrid_moe.checkpoint.reader import PACK_FILE
from vllm_hybrid_moe.cli import main


def test_somebody_elses_work_folder_is_left_alone(plain, prepare, tmp_path):
    theirs = [tmp_path / "out" / name / "notes" for name in (".work", "calibration")]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    with pytest.raises(SystemExit, match="is not empty"):
        prepare(plain, "--no-calibration")
    assert all(file.read_text() == "mine" for file in theirs)


def test_another_models_unfinished_run_leaves_no_file(plain, prepare, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    other = shutil.copytree(plain, tmp_path / "other", copy_function=shutil.copyfile)
    (other / "its_own.jinja").write_text("a template")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("vllm_hybrid_moe.calibrate.prepare.StagedModel", interrupt)
        prepare(other, "--quick")
    assert (stale := tmp_path / "out" / "its_own.jinja").exists()
    (mine := tmp_path / "out" / "mine.txt").write_text("mine")
    prepare(plain, "--no-calibration")
    assert mine.exists() and not stale.exists()


def test_paths_may_have_spaces_and_start_with_a_tilde(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my model").symlink_to(plain)
    (tmp_path / "my text").write_text("Too short.")
    with pytest.raises(SystemExit, match="my text is too short"):
        main(["prepare", "~/my model", "--output=~/my pack", "--calibration=~/my text"])
    main(["prepare", "~/my model", "--output=~/my pack", "--no-calibration"])
    assert (tmp_path / "my pack" / PACK_FILE).exists()
    main(["inspect", "~/my pack"])
    with pytest.raises(SystemExit, match="is not a folder"):
        main(["plan", "~nobody at all/model"])


@pytest.mark.parametrize(("mode", "umask"), [("--no-calibration", 0o027), ("--quick", 0o022)])
def test_it_can_be_shared_and_its_maker_still_finds_the_source(
    plain, prepare, tmp_path, empty_cache, mode, umask, request
):
    usual = os.umask(umask)
    request.addfinalizer(lambda: os.umask(usual))
    text = ["--calibration", inspect.getfile(shutil), "--workers", 1] * (mode == "--quick")
    prepare(plain, mode, *text)
    for file in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        assert file.name == ".lock" or file.stat().st_mode & 0o777 == 0o666 & ~umask, file
        assert os.fsencode(plain.parent) not in file.read_bytes(), file
    command = ["eval", str(tmp_path / "out"), "--text", __file__, "--window", "8", "--windows", "1"]
    main(command)
    shutil.rmtree(empty_cache)
    with pytest.raises(SystemExit, match=r"(?s)\./plain is not on this machine.*--reference"):
        main(command)


def test_text_that_lies_beside_the_model_is_not_copied(plain, prepare, tmp_path):
    source = shutil.copytree(plain, tmp_path / "source", copy_function=shutil.copyfile)
    for name in ("my diary.txt", "merges.txt"):
        (source / name).write_text("text")
    prepare(source, "--no-calibration")
    assert [path.name for path in (tmp_path / "out").glob("*.txt")] == ["merges.txt"]
