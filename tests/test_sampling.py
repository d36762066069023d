"""`mmdit sample`: what it writes, and that each picture can be drawn again."""

import json
import shlex

import numpy as np
import pytest
import tifffile
import torch
from diffusers import DDPMScheduler, UniPCMultistepScheduler
from helpers import mmdit, tiny_pipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load
from mmdit_diffusers.drawing.attributes import parse_attributes, spell_attribute
from mmdit_diffusers.drawing.noise import Noise
from mmdit_diffusers.drawing.plans import Plan, Settings, Subject, between
from mmdit_diffusers.drawing.sampler import Sampler, Source
from mmdit_diffusers.evaluation.generation import generators
from mmdit_diffusers.pipeline_mmdit import Attribute

ATTRIBUTES = [
    {"name": "dose", "kind": "number", "features": 2, "knots": [0.0, 5.0, 10.0]},
    {"name": "shape", "kind": "category", "features": 3, "values": ["round", "it's flat"]},
    {"name": "tags", "kind": "tags", "features": 4, "values": ["a", "b", "c, d"]},
]
BANDS = {"dtype": "uint16", "black": [0, 100, 0, 0, 0], "white": [4095, 900, 4095, 4095, 50]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_pipeline(class_names=["cat", "-1", "$(a) 'b'"]).save_pretrained(folder / "classes")
    control = {"mean": [0.0], "std": [1.0], "factor": 1}
    tiny_pipeline(sample_size=[8, 8], attributes=ATTRIBUTES, control=control).save_pretrained(folder / "paired")
    for name, channels, pixels in [("clear", 4, {"alpha": True}), ("bands", 5, BANDS)]:
        pipe = tiny_pipeline(in_channels=channels)
        pipe.register_to_config(pixels=pixels)
        pipe.save_pretrained(folder / name)
    (folder / "outlines").mkdir()
    for index in range(2):
        outline = np.random.default_rng(index).integers(0, 256, (12, 10), np.uint8)
        Image.fromarray(outline).save(folder / "outlines" / f"{index}.png")
    return folder


def sample(pipeline, output, **flags):
    mmdit("sample", pipeline, output=output, mixed_precision="no", **flags)
    if output.is_dir():
        return [json.loads(line) for line in (output / "metadata.jsonl").read_text().splitlines()]


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def assert_same(first, second):
    assert np.abs(np.asarray(first, int) - np.asarray(second, int)).max() <= 1


def assert_commands_draw_again(folder, rows):
    for row in rows:
        _, *words = shlex.split(row["settings"]["command"])
        mmdit(*words, output=folder.parent / "again.png")
        assert_same(pixels(folder.parent / "again.png"), pixels(folder / row["file_name"]))


def test_a_folder_reads_back_with_its_labels(models, tmp_path):
    sample(models / "classes", tmp_path / "out", num_images=1)
    (tmp_path / "out" / "00002.png").unlink()
    rows = sample(models / "classes", tmp_path / "out", class_labels="cat", num_images=2, seed=4)
    assert [(row["label"], row["seed"]) for row in rows] == [("cat", 0), ("-1", 0), ("cat", 4), ("cat", 4)]
    data = load(tmp_path / "out", DataConfig())
    assert [data.class_names[index] for index in data.conditions] == ["cat", "-1", "cat", "cat"]
    assert not data.skipped and not data.unused


def test_real_data_is_not_added_to(models, tmp_path):
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.png", "label": "cat"}\n')
    with pytest.raises(SystemExit, match="may be real data"):
        sample(models / "classes", tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_seed_gives_the_same_picture_in_python_and_by_the_recorded_command(models, tmp_path):
    rows = sample(models / "classes", tmp_path / "out", num_images=1, seed=5, guidance=2)
    assert_commands_draw_again(tmp_path / "out", rows)
    pipe = tiny_pipeline()
    together = pipe(guidance_scale=2, generator=generators(5, range(3))).images
    for index, row in enumerate(rows):
        generator = torch.Generator().manual_seed(row["settings"]["generator_seed"])
        [alone] = pipe(class_labels=index, guidance_scale=2, generator=generator).images
        assert_same(alone, together[index])
        assert np.array_equal(together[index], pixels(tmp_path / "out" / row["file_name"]))


def test_attributes_and_control_pictures(models, tmp_path):
    attributes = ["dose=1", "dose=7.5", "shape=it's flat", 'tags=["a", "c, d"]']
    flags = {"class_labels": "dog", "attributes": attributes, "control_image": models / "outlines", "num_images": 1}
    rows = sample(models / "paired", tmp_path / "out", **flags)
    assert [row["dose"] for row in rows] == [1, 1, 7.5, 7.5]
    assert (rows[0]["shape"], rows[0]["tags"]) == ("it's flat", ["a", "c, d"])
    assert rows[0]["conditioning_image"] == rows[2]["conditioning_image"] != rows[1]["conditioning_image"]
    assert_commands_draw_again(tmp_path / "out", rows[2:])

    row = rows[3]
    [expected] = tiny_pipeline(attributes=ATTRIBUTES, control={"mean": [0.0], "std": [1.0], "factor": 1})(
        class_labels="dog",
        attributes={name: row[name] for name in ("dose", "shape", "tags")},
        control_image=Image.open(tmp_path / "out" / row["conditioning_image"]),
        generator=generators(0, [3]),
    ).images
    assert_same(expected, pixels(tmp_path / "out" / row["file_name"]))


@given(st.lists(st.text('ab ,["=', min_size=1), unique=True))
def test_any_tags_survive_the_command_line(tags):
    attribute = Attribute({"name": "a=b", "kind": "tags", "features": 1 + len(tags), "values": tags})
    assert parse_attributes([spell_attribute("a=b", tags)], [attribute]) == {"a=b": [tags]}


def test_transparency_is_kept(models, tmp_path):
    sample(models / "clear", tmp_path / "out", num_images=1)
    picture = Image.open(tmp_path / "out" / "00000.png")
    assert picture.mode == "RGBA" and np.ptp(picture.getchannel("A")) > 100


def test_measured_data_is_written_in_its_own_units(models, tmp_path, capsys):
    rows = sample(models / "bands", tmp_path / "out", num_images=1)
    for name in ("all.npz", "grid.tiff", "view.png"):
        sample(models / "bands", tmp_path / name, num_images=1)
    assert capsys.readouterr().out.count("8-bit view") == 1

    unit = tiny_pipeline(in_channels=5)(generator=generators(0, range(3)), output_type="np").images
    expected = BANDS["black"] + unit * np.subtract(BANDS["white"], BANDS["black"])
    files = np.stack([tifffile.imread(tmp_path / "out" / row["file_name"]) for row in rows])
    assert files.dtype == np.uint16 and np.abs(files - expected).max() <= 0.51
    arrays = np.load(tmp_path / "all.npz")
    assert np.array_equal(arrays["images"], files) and arrays["label"].tolist() == ["cat", "dog", "7"]
    assert np.array_equal(tifffile.imread(tmp_path / "grid.tiff")[8:, :8], files[2])


@pytest.mark.parametrize("model", ["clear", "bands"])
def test_an_edit_keeps_the_rest_in_every_channel(model, models, tmp_path):
    [row] = sample(models / model, tmp_path / "out", class_labels="cat", num_images=1)
    start = tmp_path / "out" / row["file_name"]
    Image.fromarray(np.tri(8, dtype=bool)).save(tmp_path / "mask.png")
    sample(
        models / model,
        tmp_path / "out",
        class_labels="dog",
        num_images=1,
        image=start,
        mask_image=tmp_path / "mask.png",
    )
    read = pixels if model == "clear" else tifffile.imread
    assert np.array_equal((read(start) != read(start.with_stem("00001"))).any(axis=2), np.tri(8))


def test_variations_lie_as_far_as_asked(models, tmp_path):
    sample(models / "classes", tmp_path / "original.png", class_labels="cat", noise="0:1")
    distances = []
    for distance in (0.05, 0.3, 1):
        folder = tmp_path / f"at-{round(100 * distance)}"
        rows = sample(models / "classes", folder, class_labels="cat", noise="0:1", variation=distance, num_images=3)
        apart = [np.abs(pixels(folder / row["file_name"]) - pixels(tmp_path / "original.png")).mean() for row in rows]
        distances += [min(apart), max(apart)]
        assert_commands_draw_again(folder, rows[:1])
    assert distances[0] > 0 and distances == sorted(distances)


@given(st.lists(st.tuples(st.floats(0.01, 1), st.integers(0, 2), st.integers(0, 2)), max_size=6))
def test_mixed_noise_has_a_name_and_stays_standard(moves):
    noise = Noise.of(0, 0)
    for distance, seed, number in moves:
        noise = noise.towards(Noise.of(seed, number), distance)
    assert Noise.parse(str(noise)) == noise
    assert noise.draw((20_000,))[0].std() == pytest.approx(1, abs=0.02)


def test_a_morph_goes_from_one_picture_to_the_other_in_small_steps(models, tmp_path):
    labels = ["cat", " -1"]
    sample(models / "classes", tmp_path / "ends", class_labels=labels, num_images=1)
    rows = sample(models / "classes", tmp_path / "out", class_labels=labels, morph=9, animation=tmp_path / "a.gif")
    frames = np.stack([pixels(tmp_path / "out" / row["file_name"]) for row in rows])
    assert_same(frames[[0, -1]], [pixels(tmp_path / "ends" / f"0000{index}.png") for index in (0, 1)])
    assert np.abs(np.diff(frames, axis=0)).mean((1, 2, 3)).max() < np.abs(frames[0] - frames[-1]).mean() / 4
    assert Image.open(tmp_path / "a.gif").n_frames == 16

    _, *words = shlex.split(rows[4]["settings"]["command"])
    mmdit(*words, output=tmp_path / "again")
    assert_same(pixels(tmp_path / "again" / "00004.png"), frames[4])


@pytest.mark.parametrize(
    "build",
    [
        tiny_pipeline,
        lambda: tiny_pipeline(UniPCMultistepScheduler()),
        lambda: tiny_pipeline(DDPMScheduler(clip_sample=False), prediction_type="epsilon"),
    ],
)
def test_a_blend_of_classes_follows_the_mean_prediction(build):
    plan = between(Plan(Subject("cat"), Noise.of(0, 0)), Plan(Subject("dog"), Noise.of(0, 0)), 0.75)
    [batch] = Sampler(Source("", mixed_precision="no"), build()).draw([plan], Settings())

    pipe = build()
    forward = pipe.transformer.forward

    def mean_prediction(latents, class_labels, **inputs):
        cat, dog = (forward(latents, class_labels=class_labels + index, **inputs)[0] for index in (0, 1))
        return (0.25 * cat + 0.75 * dog,)

    pipe.transformer.forward = mean_prediction
    expected = pipe(class_labels=0, generator=generators(0, [0]), output_type="pt").images
    torch.testing.assert_close(batch.images, expected, atol=2e-3, rtol=0)


def test_an_adapter_has_a_strength(models, tmp_path):
    down, up = torch.randn(2, 2, 16, generator=torch.Generator().manual_seed(0))
    layer = "transformer.time_embedding.0"
    save_file(
        {f"{layer}.lora_A.weight": down.clone(), f"{layer}.lora_B.weight": up.T.clone().contiguous()},
        tmp_path / "lora.safetensors",
    )
    one = {"class_labels": "cat", "noise": "0:0"}
    sample(models / "classes", tmp_path / "base.png", **one)
    for scale in (0, 0.5):
        rows = sample(models / "classes", tmp_path / "out", lora=tmp_path / "lora.safetensors", lora_scale=scale, **one)
    assert_same(pixels(tmp_path / "out" / "00000.png"), pixels(tmp_path / "base.png"))
    assert np.abs(pixels(tmp_path / "out" / "00001.png") - pixels(tmp_path / "base.png")).max() > 2
    assert_commands_draw_again(tmp_path / "out", rows)


def test_a_number_is_morphed_by_its_value(models, tmp_path):
    flags = {"attributes": ["dose=2", "dose=4"], "control_image": models / "outlines" / "0.png", "noise": "0:0"}
    rows = sample(models / "paired", tmp_path, class_labels="cat", morph=5, **flags)
    assert [row["dose"] for row in rows] == [2, 2.5, 3, 3.5, 4]


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("classes", {"attributes": "a=1"}, "takes no --attributes"),
        ("classes", {"control_image": "a.png"}, "takes no --control_image"),
        ("classes", {"noise": "3"}, "neither SEED:NUMBER"),
        ("classes", {"noise": "0:3x0"}, "no weight"),
        ("classes", {"noise": "0:3", "num_images": 2}, "one picture"),
        ("classes", {"noise": ["0:0", "0:1"], "morph": 4}, "one for each key"),
        ("classes", {"class_labels": "cat", "noise": "0:0", "morph": 4}, "needs two pictures"),
        ("classes", {"lora_scale": 0.5}, "needs an adapter"),
        ("paired", {}, "as --control_image"),
        ("paired", {"control_image": "absent"}, "does not exist"),
        ("paired", {"control_image": "."}, "lies among the control pictures"),
        ("paired", {"attributes": "weight=1"}, "a name among 'dose'"),
        ("paired", {"attributes": "dose=nan"}, "takes a number"),
        ("paired", {"attributes": "tags=a,z"}, "no value 'z'"),
    ],
)
def test_bad_flags_name_the_cause(model, flags, message, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        mmdit("sample", models / model, output="out", **flags)
    assert not any(tmp_path.iterdir())
