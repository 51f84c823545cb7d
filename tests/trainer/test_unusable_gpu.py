"""A run on a machine whose GPU torch cannot use."""

import torch

from rollwise.models import devices
from tests.runs import train


def test_a_new_run_and_a_resumed_one_each_say_why_once(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "_why_unavailable", lambda: "The driver is too old.")
    for steps in (1, 2):
        train(tiny, tmp_path, {"model.device": "auto", "run.steps": steps})
        assert capsys.readouterr().err.count("runs on the CPU. The driver is too old.") == 1
