"""Prompts with images get the ids and pixels that transformers' own processor gives."""

import json
import pickle
import shutil

import pytest
import torch
from transformers import AutoProcessor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rollwise.chat.demonstrations import DemonstrationEncoder
from rollwise.chat.vision import marked
from rollwise.config.loading import load
from rollwise.episodes import Demonstration
from rollwise.errors import InputError
from rollwise.images import ImageToken, TextPrompt, with_placeholders
from tests.tiny import save_model
from tests.tiny_vision import (
    IMAGE_ID,
    VISION_FAMILIES,
    asking,
    chat_for,
    needs_auto_processor,
    picture,
    plain_inputs,
    plain_processor,
    save_vision_model,
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: save_vision_model(tmp_path_factory.mktemp(family), family) for family in VISION_FAMILIES}


def chat_of(folder, settings=None):
    return chat_for(load({"model.name": str(folder)} | (settings or {})).config)


def sources(ids):
    return [token.source for token in ids if isinstance(token, ImageToken) and not token.index]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_ids_and_pixels_are_the_processors(folders, family):
    folder, chat = folders[family], chat_of(folders[family])
    two_turns = [
        {"role": "system", "content": "0"},
        *asking("a?", picture(0), picture(1, (9, 40))),
        {"role": "assistant", "content": "1"},
        *asking("\nb?", picture(2, (70, 20))),
    ]
    for messages in (two_turns, [{"role": "user", "content": "today?"}]):
        ids = chat.encode(messages)
        assert with_placeholders(ids) == plain_inputs(folder, messages)["input_ids"][0].tolist()
        assert IMAGE_ID not in ids

    messages = asking("a?", picture(3, (40, 17)))
    ids, plain = pickle.loads(pickle.dumps(chat.encode(messages))), plain_inputs(folder, messages)
    (source,) = sources(ids)
    made = source.preprocess(source.image.open())
    assert set(made) == {name for name in plain if name.startswith(("pixel", "image"))}
    assert all(torch.equal(made[name], plain[name]) for name in made)
    assert source.grid == (tuple((plain["image_grid_thw"][0, 1:] // 2).tolist()) if "qwen" in family else None)
    assert len(ids) - len(chat.encode("a?")) <= chat.processor.token_bound((40, 17))
    assert ids != chat.encode(asking("a?", picture(4, (40, 17))))
    assert chat.text_of(ids) == chat.tokenizer.decode(plain["input_ids"][0])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "gemma3"])
def test_text_that_spells_a_placeholder_is_text(folders, family):
    chat = chat_of(folders[family])
    spelled = "a".join(chat.processor.placeholders)
    ids = chat.encode(asking(spelled, picture(0)))
    assert IMAGE_ID not in (*ids, *chat.encode(spelled))
    assert [token for token in ids if token < 0] == [
        token for token in chat.encode(asking("a", picture(0))) if token < 0
    ]


def test_text_that_has_been_through_the_template_keeps_its_placeholders(folders):
    chat = chat_of(folders["qwen2_vl"])
    messages = asking("a?", picture(0))
    formatted = chat.render([marked(messages[0])])
    assert chat.encode(TextPrompt([marked(asking(formatted, picture(0))[0])])) == chat.encode(messages)


def test_a_demonstration_has_the_images_of_its_later_turns(folders):
    folder = folders["idefics3"]
    prompt = [*asking("a?", picture(0)), {"role": "assistant", "content": "1"}, *asking("b?", picture(1))]
    messages = [*map(marked, prompt), {"role": "assistant", "content": "2"}]
    (sequence,) = DemonstrationEncoder(chat_of(folder)).encode(Demonstration(messages, [1, 3]))
    assert with_placeholders(sequence.token_ids[:-2]) == plain_inputs(folder, prompt)["input_ids"][0].tolist()
    assert len(sources(sequence.token_ids)) == 2
    assert sum(sequence.mask) == 4


def test_each_size_gets_the_processors_own_tiles(folders):
    arguments = {"size": {"longest_edge": 25}}
    chat = chat_of(folders["idefics3"], {"model.processor_args": arguments})
    plain = plain_processor(folders["idefics3"], **arguments)
    for size in [(50, 50), (87, 23), (28, 44), (84, 1), (40, 67), (3, 4)]:
        messages = asking("a", picture(0, size))
        ids = with_placeholders(chat.encode(messages))
        assert ids == plain.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)[0]
        assert len(ids) - len(chat.encode("a")) <= chat.processor.token_bound(size)


def test_a_template_that_drops_images_is_refused(folders):
    chat = chat_of(folders["gemma3"], {"data.chat_template": "{{ messages[0].content }}"})
    with pytest.raises(InputError, match="wrote <start_of_image> 0 times for 1 images"):
        chat.encode(asking("a", picture(0)))


@needs_auto_processor
def test_processor_args_apply_and_are_saved(folders, tmp_path):
    chat = chat_of(folders["idefics3"], {"model.processor_args": {"do_image_splitting": False}})
    messages = asking("a?", picture(0))
    assert sources(chat.encode(messages))[0].count == 4
    chat.tokenizer.save_pretrained(tmp_path)
    chat.save_processor(tmp_path)
    saved = AutoProcessor.from_pretrained(tmp_path)
    made = saved.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    assert made[0] == with_placeholders(chat.encode(messages))


@pytest.mark.parametrize("arguments", [{"size": {"longest_edge": 256}}, {"max_pixels": 256}])
def test_a_size_wins_over_qwens_older_setting(folders, tmp_path, arguments):
    folder = shutil.copytree(folders["qwen2_vl"], tmp_path / "model")
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"min_pixels": 64, "max_pixels": 1024}))
    chat = chat_of(folder, {"model.processor_args": arguments})
    assert sources(chat.encode(asking("a", picture(0, 64))))[0].grid == (2, 2)
    chat.save_processor(tmp_path)
    assert AutoImageProcessor.from_pretrained(tmp_path)(picture(0, 64))["image_grid_thw"].tolist() == [[1, 4, 4]]


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("idefics3", {"do_image_spliting": False}, "Did you mean 'do_image_splitting'"),
        ("idefics3", {"do_image_splitting": "never"}, "fails with"),
        ("idefics3", {"size": "big"}, "fails with"),
        ("qwen2_vl", {"patch_size": 2}, "cannot be changed"),
        ("gemma3", {"size": {"height": 8, "width": 8}}, "cannot be changed"),
        ("llama", {"size": 3}, "has no image processor"),
    ],
)
def test_bad_processor_args_are_refused(folders, tmp_path, family, arguments, message):
    with pytest.raises(InputError, match=f"model.processor_args.*{message}"):
        chat_of(folders.get(family) or save_model(tmp_path), {"model.processor_args": arguments})
