"""What stands at an output's path, empty arguments, and standard streams that are closed."""

import os
import shlex
import stat
import subprocess
import sys

import pytest
from model_files import pth_bytes, world_vocabulary, write_shards, written
from tiny_models import random_weights, tuned_state

import wkvlab
from wkvlab.cli import info, main
from wkvlab.models.formats.atomic import atomic_write

WEIGHTS = random_weights("7", vocab=300)
RUN = ["run", "model", "--prompt-file", "prompt", "--state-tuning", "tuned", "-n", "1", "-q"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    write_shards(tmp_path / "model", WEIGHTS)
    written(tmp_path / "model/rwkv_vocab.txt", world_vocabulary().encode())
    written(tmp_path / "model/config.json", b"{}")
    written(tmp_path / "tuned", pth_bytes(tuned_state()))
    written(tmp_path / "prompt", b"hi")
    os.symlink("model/part-0.safetensors", "link")
    os.link("model/part-1.safetensors", "hard link")
    return tmp_path


@pytest.mark.parametrize(
    "output",
    [
        *("model/model.safetensors.index.json", "model/part-2.safetensors", "model/config.json"),
        *("model/rwkv_vocab.txt", "model/../prompt", "tuned", "link", "hard link"),
    ],
)
def test_a_state_never_replaces_an_input(output, folder, capsys):
    before = (folder / output).read_bytes()
    assert main([*RUN, "--save-state", output]) == 1
    assert "would overwrite the input" in capsys.readouterr().err
    assert (folder / output).read_bytes() == before


def test_a_state_may_replace_the_one_it_continues(folder):
    assert main([*RUN, "--save-state", "state"]) == 0
    before = (folder / "state").read_bytes()
    assert main([*RUN, "--load-state", "state", "--save-state", "state"]) == 0
    assert (folder / "state").read_bytes() != before


def save_a_state(path):
    wkvlab.load("model").new_state().save(path)


def save_bytes(path):
    with atomic_write(path) as file:
        file.write(b"new")


@pytest.mark.parametrize("save", [save_a_state, save_bytes])
def test_links_permissions_and_pipes_are_respected(save, folder):
    save("plain")
    content = (folder / "plain").read_bytes()
    assert os.stat("plain").st_mode == os.stat("prompt").st_mode

    written(folder / "shared", b"old").chmod(0o660)
    for target in ("shared", "absent"):
        os.symlink(target, link := f"to {target}")
        save(link)
        assert os.readlink(link) == target
        assert (folder / target).read_bytes() == content
    assert stat.S_IMODE(os.stat("shared").st_mode) == 0o660

    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save("pipe")
        assert reader.read() == content
    assert (folder / "pipe").is_fifo()


def test_a_read_only_file_is_kept(folder, monkeypatch):
    written(folder / "kept", b"old").chmod(0o444)
    if os.geteuid() == 0:  # root may write anything
        monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200))
    with pytest.raises(PermissionError, match="kept: it is read-only"):
        save_bytes("kept")
    assert (folder / "kept").read_bytes() == b"old"


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            [*RUN, f"--{name}"]
            for name in ("load-state", "save-state", "tokenizer", "state-tuning")
        ),
        ["run", "--prompt", "a"],
        ["demo", "--output"],
        ["check"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_an_empty_argument_is_refused(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, ""])
    assert "must not be empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [
        ("<&- >&- 2>&-", 0, ""),
        ("--prompt-file - <&-", 1, "standard input is closed"),
        pytest.param(
            ">/dev/full",
            1,
            "No space left on device",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full"),
        ),
    ],
)
def test_standard_streams_that_are_closed_or_full(redirection, status, message, folder):
    command = shlex.join([sys.executable, "-m", "wkvlab", *RUN, "--save-state", "state"])
    done = subprocess.run(f"{command} {redirection}", shell=True, capture_output=True, text=True)
    assert done.returncode == status
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == bool(message)
    assert (folder / "state").exists() == (status == 0)


def test_info_keeps_its_columns_apart():
    rows = dict(line.split("  ", 1) for line in info.report().splitlines())
    assert rows["conv_transpose1d"].split()[0] == "reference,"
