import base64
import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image as Pillow

from rollwise.errors import InputError
from rollwise.images import Image, as_text, for_user_code, images_in
from tests.tiny_vision import picture

PLACE, WHAT = {"type": "image"}, {"type": "text", "text": "What?"}


def saved(pil, format="PNG", **options):
    file = io.BytesIO()
    pil.save(file, format, **options)
    return file.getvalue()


def uri(seed):
    return "data:image/png;base64," + base64.b64encode(saved(picture(seed))).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def seeds_in(prompt):
    pixels = [picture(seed).tobytes() for seed in range(3)]
    return [pixels.index(image.open().tobytes()) for image in images_in(prompt.content)]


@pytest.fixture
def see(load, tmp_path):
    """Loads rows for a vision model from set/rows.jsonl, beside 0.png, 1.png and 2.png."""
    (folder := tmp_path / "set").mkdir()
    for seed in range(3):
        picture(seed).save(folder / f"{seed}.png")

    def _see(*rows, sees=True, **settings):
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return load("set/rows.jsonl", sees_images=lambda: sees, **settings)

    return _see


@pytest.mark.parametrize(
    ("row", "text", "seeds"),
    [
        ({"prompt": "What?", "image": "1.png"}, "<image>What?", [1]),
        ({"prompt": "What?", "Image": uri(1)}, "<image>What?", [1]),
        ({"prompt": "What?", "images": ["2.png", "0.png"], "image": "2.png"}, "<image><image>What?", [2, 0]),
        ({"prompt": "Is <image> like <image>?", "images": '["1.png", "0.png"]'}, "Is <image> like <image>?", [1, 0]),
        ({"prompt": "What?", "image": ""}, "What?", []),
        ({"prompt": "Is <image> a tag?"}, "Is <image> a tag?", []),
        ({"prompt": user(WHAT, PLACE), "images": [{"path": "1.png", "bytes": None}]}, "What?<image>", [1]),
        ({"prompt": user(PLACE, {"type": "text", "text": "<image>?"}), "image": "1.png"}, "<image><image>?", [1]),
        ({"prompt": user(PLACE | {"path": "2.png"}, PLACE, WHAT), "image": "1.png"}, "<image><image>What?", [2, 1]),
        ({"prompt": user(PLACE | {"image": "1.png"}, WHAT), "image": uri(1)}, "<image>What?", [1]),
        ({"prompt": user(PLACE | {"url": uri(2)})}, "<image>", [2]),
        ({"prompt": user(WHAT, {"type": "image_url", "image_url": {"url": uri(2)}})}, "What?<image>", [2]),
        ({"prompt": [{"role": "user", "content": "What?", "images": ["1.png"]}]}, "<image>What?", [1]),
    ],
)
def test_the_usual_forms(see, row, text, seeds):
    (prompt,) = see(row).train
    assert as_text(prompt.content) == (text if isinstance(row["prompt"], str) else [{"role": "user", "content": text}])
    assert seeds_in(pickle.loads(pickle.dumps(prompt))) == seeds


def test_python_objects_parquet_and_data_sets(see, load, tmp_path):
    datasets = pytest.importorskip("datasets")
    cells = [picture(0), saved(picture(1)), tmp_path / "set/2.png"]
    prompts = load([{"prompt": "?", "image": cell} for cell in cells], sees_images=lambda: True).train
    assert list(map(seeds_in, prompts)) == [[0], [1], [2]]
    assert [prompt.columns["image"] for prompt in prompts] == [*cells[:2], str(cells[2])]

    rows = [{"prompt": user(WHAT, PLACE), "images": [{"bytes": saved(picture(0)), "path": "gone.png"}]}]
    rows += [{"prompt": user(PLACE, WHAT), "images": [{"bytes": None, "path": "1.png"}]}]
    parts = [{"type": "text", "text": "?"}, {"type": "image", "text": None}]
    pq.write_table(pa.Table.from_pylist([row | {"prompt": user(*parts)} for row in rows]), tmp_path / "set/a.parquet")
    data_set = datasets.Dataset.from_dict({"prompt": ["?", "?"], "images": [[picture(0)], [picture(1)]]})
    for source in ("set/a.parquet", data_set):
        prompts = load(source, sees_images=lambda: True).train
        assert list(map(seeds_in, prompts)) == [[0], [1]]
        assert for_user_code(prompts[1].columns["images"])[0].tobytes() == picture(1).tobytes()


def test_a_data_set_of_large_images_is_read_a_few_rows_at_a_time(load):
    datasets = pytest.importorskip("datasets")
    noise = np.random.default_rng(0).integers(0, 256, (12, 512, 512, 3), np.uint8)
    cells = [saved(Pillow.fromarray(each), "BMP") for each in noise]
    prompts = load(datasets.Dataset.from_dict({"prompt": ["?"] * 12, "image": cells}), sees_images=lambda: True).train
    assert [images_in(prompt.content)[0].data for prompt in prompts] == cells


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "9.png"}, r"no image file '/.*/set/9.png'"),
        ({"image": "."}, "no image file"),
        ({"image": "https://example.invalid/a.png"}, "does not fetch; download it"),
        ({"image": "rows.jsonl"}, "'rows.jsonl' is in none of the formats"),
        ({"image": "cut.png"}, "'cut.png' is damaged"),
        ({"image": "cut.jpg"}, "'cut.jpg' is damaged"),
        ({"image": "large.png"}, "101 by 100 pixels, over data.max_image_pixels=10000"),
        ({"image": "data:image/png;base64,abcde"}, "not whole base64"),
        ({"image": 7}, "not int"),
        ({"prompt": "<image><image>", "image": "1.png"}, "place for 2 images .* which hold 1"),
        ({"prompt": user(PLACE, WHAT)}, "place for 1 image .* which hold 0"),
        ({"prompt": user(PLACE | {"path": "0.png"}), "image": "1.png"}, "the column has others"),
        ({"prompt": [{"role": "system", "content": [PLACE]}, *user(WHAT)], "image": "1.png"}, "only a user's"),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, "parts that are text or images"),
    ],
)
def test_a_bad_image_is_a_bad_row(see, tmp_path, row, message):
    for name, format in (("cut.png", "PNG"), ("cut.jpg", "JPEG")):
        whole = saved(picture(0, 96), format)
        (tmp_path / "set" / name).write_bytes(whole[: len(whole) * 4 // 5])
    picture(0, (101, 100)).save(tmp_path / "set/large.png")
    rows = {"prompt": "What?", "image": "0.png"}, {"prompt": "What?"} | row
    with pytest.raises(InputError, match=f"set/rows.jsonl, line 2: .*{message}"):
        see(*rows, max_image_pixels=10_000)
    assert list(map(seeds_in, see(*rows, max_image_pixels=10_000, bad_rows="drop").train)) == [[0]]


def test_an_image_that_goes_missing_later_names_its_row(see, tmp_path):
    prompts = see({"prompt": "What?", "image": "0.png"}).train
    (tmp_path / "set/0.png").unlink()
    with pytest.raises(InputError, match="line 1: there is no image file"):
        prompts[0]


def test_without_pillow_it_says_what_to_install(see, monkeypatch):
    monkeypatch.setattr("rollwise.data.row_images.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'^set/rows.jsonl has images, .*rollwise\[vision\]"$'):
        see({"prompt": "What?", "image": "0.png"}, bad_rows="drop")


def test_a_text_model_does_not_see_the_column_and_refuses_parts(see):
    data = see({"prompt": "Fix <image>.", "image": "python:3.12"}, sees=False)
    assert (data.train[0].content, data.train[0].columns) == ("Fix <image>.", {"image": "python:3.12"})
    assert "does not see the column 'image'" in data.notices[1]
    with pytest.raises(InputError, match="line 1: a message has an image, and the model takes only text"):
        see({"prompt": user(PLACE | {"path": "0.png"})}, sees=False)


def test_with_no_model_a_column_counts_if_it_holds_an_image(load):
    assert load([{"prompt": "?", "image": picture(0)}]).train.has_images
    assert not load([{"prompt": "?", "image": "python:3.12"}]).train.has_images


def test_templates_and_system_prompts(see):
    (prompt,) = see(
        {"prompt": user(WHAT, PLACE), "image": "1.png"}, prompt_template="Q: {prompt}!", system_prompt="S"
    ).train
    assert [message["content"] for message in as_text(prompt.content)] == ["S", "Q: What?<image>!"]
    for template, text in (("Name it: {image}", "Name it: <image>"), ("Name it.", "<image>Name it.")):
        (prompt,) = see({"image": "2.png"}, prompt_template=template).train
        assert (as_text(prompt.content), seeds_in(prompt)) == (text, [2])


def test_rows_with_one_text_differ_by_their_pixels(see, tmp_path):
    (tmp_path / "set/copy.png").write_bytes((tmp_path / "set/0.png").read_bytes())
    rows = [{"prompt": "What?", "image": f"{name}.png"} for name in (0, 1, 2, "copy")]
    prompts = see(*rows).train
    hashes = list(map(prompts.text_hash, range(4)))
    assert (len(set(hashes)), hashes[0]) == (3, hashes[3])
    data = see(*rows, hold_out=True)
    assert len(data.eval) == 1
    assert {seeds_in(prompt)[0] for prompt in data.train} == {0, 1, 2} - set(seeds_in(data.eval[0]))
    assert see(*rows).train.fingerprint == prompts.fingerprint
    picture(5).save(tmp_path / "set/1.png")
    assert see(*rows).train.fingerprint != prompts.fingerprint


def test_supervised_rows(see):
    reply = {"role": "assistant", "content": "A."}
    row = {"messages": [*user(PLACE, WHAT), reply, *user(WHAT, PLACE), reply], "images": ["2.png", "1.png"]}
    shown = see(row, supervised=True).train.demonstration(0)
    assert [image.open().tobytes() for image in images_in(shown.messages)] == [picture(n).tobytes() for n in (2, 1)]
    assert shown.trained_turns == [1, 3]
    with pytest.raises(InputError, match=r"line 1: .*the completion has an image"):
        see({"prompt": "?", "completion": [{"role": "assistant", "content": [PLACE]}]}, supervised=True)


def transparent_palette():
    pil = Pillow.new("P", (8, 8), 0)
    pil.putpalette([0, 0, 0])
    pil.info["transparency"] = 0
    return pil


@pytest.mark.parametrize(
    ("pil", "format", "colour"),
    [
        (Pillow.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Pillow.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
        (transparent_palette(), "GIF", (255, 255, 255)),
        (Pillow.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Pillow.new("1", (8, 8), 1), "BMP", (255, 255, 255)),
        (Pillow.new("I;16", (8, 8), 100 * 257), "PNG", (100, 100, 100)),
        (Pillow.new("F", (8, 8), 0.4), "TIFF", (102, 102, 102)),
        (Pillow.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
    ],
)
def test_colours_are_as_a_viewer_shows_them(pil, format, colour):
    for image in (Image(saved(pil, format)), Image.of(pil)):
        assert image.open().getpixel((4, 4)) == colour


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photograph_is_turned_upright(format):
    pil, exif = Pillow.new("RGB", (64, 32)), Pillow.Exif()
    pil.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6  # the left side is the top
    data = saved(pil, format, exif=exif)
    for image in (Image(data), Image.of(Pillow.open(io.BytesIO(data)))):
        upright = image.open().convert("L")
        assert image.size == upright.size == (32, 64)
        assert upright.getpixel((16, 8)) > 240 > 15 > upright.getpixel((16, 56))
