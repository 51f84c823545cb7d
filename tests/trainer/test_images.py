"""Runs whose data has images: what is refused, what the user's code gets, and what is recorded and saved."""

import base64
import io
import json
import re

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import rollwise
from rollwise.errors import InputError
from rollwise.trainer.export import export_checkpoint
from tests.runs import ROWS, SMALL, digits, groups_of, train
from tests.tiny_vision import needs_auto_processor, picture, plain_processor, save_vision_model

PICTURED = [{"prompt": "a?", "image": picture(seed), "answer": str(seed)} for seed in range(12)]
UNFILTERED = {"batch.filter": "none", "sampling.truncated": "keep", "sampling.max_new_tokens": 6, "run.steps": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("model"), "idefics3")


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("rollwise.trainer.training_run.load_components", lambda *_, **__: pytest.fail("weights loaded"))


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"sampling.engine": "vllm", "sampling.urls": ["http://127.0.0.1:1"]}, PICTURED, "sampling.engine=native"),
        ({"algorithm.preset": "distill", "teacher.name": "another/model"}, PICTURED, "teacher.name=self"),
        ({"environment.command": "true"}, PICTURED, "endpoint takes only text"),
        ({"model.train_vision": True}, ROWS, "no training prompt has an image"),
        ({"data.max_prompt_tokens": 30}, PICTURED, "row 1: the prompt has 42 tokens"),
    ],
)
def test_refusals(model, tmp_path, no_weights, settings, rows, message):
    with pytest.raises(InputError, match=message):
        train(model, tmp_path / "run", settings, rows=rows)


def test_the_one_image_that_is_too_large_for_the_model_is_found(tmp_path, no_weights):
    model = save_vision_model(tmp_path / "model", "qwen2_vl")
    settings = {"model.processor_args": {"max_pixels": 10**6}}
    rows = [{"prompt": "a" * 50, "image": picture(0, 8)}] * 40
    for size, message in (((200, 200), "the prompt has 6\\d\\d tokens"), ((900, 4), "image of 900 by 4 pixels")):
        with pytest.raises(InputError, match=f"row 41: .*{message}"):
            train(model, tmp_path / "run", settings, rows=[*rows, {"prompt": "a", "image": picture(0, size)}])


def test_a_run_records_thumbnails_and_gives_rewards_their_images(model, tmp_path):
    def sees(prompts, completions, image, answer, **_):
        assert (prompts[0], type(completions[0])) == ("<image>a?", str)
        return [float(each.tobytes() == picture(int(answer[0])).tobytes()) for each in image]

    settings = UNFILTERED | {"run.eval_every": 1}
    result = train(model, tmp_path / "run", settings, rewards=[sees, digits], rows=PICTURED)
    assert result.metrics[-1]["eval/function/sees"] == 1
    groups, page = groups_of(result.run_dir), (result.run_dir / "report.html").read_text()
    assert len(groups) == 2
    for group in groups:
        (uri,) = group["thumbnails"]
        assert (group["prompt"], uri in page) == ("<image>a?", True)
        shown, source = Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))), picture(group["row"])
        assert list(shown.convert("L").tobytes()) == pytest.approx(list(source.convert("L").tobytes()), abs=40)

    rollwise.evaluate(model, PICTURED[:1], [digits], SMALL | UNFILTERED, out=tmp_path / "answers.jsonl")
    assert json.loads((tmp_path / "answers.jsonl").read_text().splitlines()[0])["prompt"] == "<image>a?"


def test_an_environment_gets_the_chat_with_its_images(model, tmp_path):
    class Looks:
        def reset(self, prompt, answer):
            image, text = prompt[0]["content"]
            self.right = image["image"].tobytes() == picture(int(answer)).tobytes() and text["text"] == "a?"
            return "b"

        def on_message(self, text):
            return None

        def get_reward(self):
            return float(self.right)

    rows = [row | {"prompt": [{"role": "user", "content": "a?"}]} for row in PICTURED]
    result = train(model, tmp_path / "run", UNFILTERED, rewards=[], rows=rows, environment=Looks)
    assert {episode["score"] for group in groups_of(result.run_dir) for episode in group["episodes"]} == {1}


def test_supervised_training_learns_what_only_the_image_shows(model, tmp_path):
    rows = [{"prompt": "a?", "image": picture(seed), "completion": str(seed)} for seed in range(4)]
    settings = {"algorithm.preset": "sft", "batch.groups": 4, "optimizer.lr": 1e-2, "run.steps": 25}
    config = {"model.dtype": "float32", "run.dir": str(tmp_path / "run")} | settings
    result = rollwise.train(model, rows, config=config)
    trained, processor = AutoModelForImageTextToText.from_pretrained(result.model_dir), plain_processor(model)
    for row in rows:
        parts = [{"type": "image", "image": row["image"]}, {"type": "text", "text": "a?"}]
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = processor(text=text, images=row["image"], add_special_tokens=False, return_tensors="pt")
        assert processor.decode(trained(**inputs).logits[0, -1].argmax()) == row["completion"]


@needs_auto_processor
def test_training_on_text_keeps_the_processor_and_its_settings(model, tmp_path, monkeypatch):
    settings = UNFILTERED | {"model.processor_args": {"do_image_splitting": False}}
    result = train(model, tmp_path / "run", settings)
    export_checkpoint(result.run_dir, tmp_path / "out", None)
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)[1], names := {})
    for processor in (AutoProcessor.from_pretrained(result.model_dir), names["processor"]):
        assert processor.image_processor.do_image_splitting is False
        assert processor.chat_template == AutoProcessor.from_pretrained(model).chat_template
