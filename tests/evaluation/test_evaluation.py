import functools
import json
import shutil

import numpy as np
import pytest
import scipy.linalg
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from helpers import (
    exit_codes,
    mmdit,
    start_ranks,
    tiny_pipeline,
    train,
    word_tokenizer,
    words,
    write_text_encoder,
)
from huggingface_hub import ModelCard
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.data.load import load
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.evaluation import distances
from mmdit_diffusers.evaluation.classification import best_classes
from mmdit_diffusers.evaluation.clip import ClipScorer
from mmdit_diffusers.evaluation.features import Extractor, load_extractor

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def digits():
    return load(None, DataConfig())


def results(folder):
    return json.loads((folder / "evaluation.json").read_text())


def test_the_metrics_agree_with_an_independent_implementation():
    rng = np.random.default_rng(0)
    real, fake = rng.normal(size=(200, 6)), 0.6 * rng.normal(size=(200, 6)) + 0.3
    a, b = np.cov(real.T), np.cov(fake.T)
    frechet = np.square(real.mean(0) - fake.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    within = [((x @ x.T / 6 + 1) ** 3)[~np.eye(200, dtype=bool)].mean() for x in (real, fake)]
    kernel = sum(within) - 2 * ((real @ fake.T / 6 + 1) ** 3).mean()
    precision, recall = (
        (cdist(x, cloud) <= np.sort(cdist(cloud, cloud))[:, 3]).any(1).mean()
        for x, cloud in ((fake, real), (real, fake))
    )
    ours = distances.distances(torch.tensor(fake), torch.tensor(real), "inception")
    assert list(ours.values()) == pytest.approx([frechet, kernel, precision, recall], rel=1e-5)
    assert precision > recall + 0.2 and list(ours)[:2] == ["FID", "KID"]
    assert not any("FID" in name for name in distances.distances(torch.tensor(fake), torch.tensor(real), "other"))


def test_real_images_are_near_the_floor_and_blur_and_noise_worsen_steadily(digits):
    extractor, rng = load_extractor("pixels", CPU, 8), np.random.default_rng(0)
    real, other = extractor.features(digits.images[0::10]), digits.images[1::10].astype(float)

    def measure(images):
        return list(
            distances.distances(extractor.features(images.clip(0, 255).astype(np.uint8)), real, "pixels").values()
        )

    floor = measure(other)
    assert abs(floor[1]) < 1e-3 and min(floor[2:]) > 0.75
    for spoil in (
        lambda level: gaussian_filter(other, (0, level, level, 0)),
        lambda level: other + rng.normal(0, 30 * level, other.shape),
    ):
        scores = np.array([floor, *(measure(spoil(level)) for level in (1, 2, 3))])
        assert (np.diff(scores[:, :2], axis=0) > 0).all() and scores[-1, 0] > 5 * floor[0] and scores[-1, 3] < 0.5


def test_evaluate_writes_results_into_the_card_until_the_weights_change(trained, shapes, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    mmdit("evaluate", run, data=shapes, features="pixels", num_samples=32, cache_dir=tmp_path / "cache")
    [result] = results(run)
    assert result["metrics"]["Class accuracy (pixels-16)"] == 1 and result["num_samples"] == 32
    card = ModelCard.load(run / "README.md")
    assert [entry.metric_value for entry in card.data.eval_results] == list(result["metrics"].values())
    assert "32 samples" in card.data.eval_results[0].metric_name
    assert (run / "nearest_training_images.png").exists() and len(list(tmp_path.glob("cache/**/features-*"))) == 1
    train(run, shapes, 121, train_batch_size=16)
    assert "Evaluation" not in (run / "README.md").read_text()


def test_two_processes_give_the_same_figures(trained, shapes, tmp_path):
    flags = {"data": shapes, "features": "pixels", "num_samples": 21, "mixed_precision": "no"}
    mmdit("evaluate", trained, **flags, output_dir=tmp_path / "one", batch_size=4)
    ranks = start_ranks(
        ["evaluate", str(trained), *words(**flags, output_dir=tmp_path / "two", batch_size=5)], tmp_path / "log"
    )
    assert exit_codes(*ranks) == [0, 0], (tmp_path / "log").read_text()
    assert results(tmp_path / "two")[0]["metrics"] == pytest.approx(results(tmp_path / "one")[0]["metrics"], rel=0.01)


def test_clip_score_and_dinov2_features_on_small_models(captioned, t5, tmp_path):
    import transformers

    clip = write_text_encoder(tmp_path / "clip", "clip")
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    transformers.CLIPProcessor(pictures, word_tokenizer()).save_pretrained(clip)
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    run = train(tmp_path / "run", captioned, text_encoder=t5)
    mmdit("evaluate", run, data=captioned, features=tmp_path / "dino", feature_size=28, clip_model=clip, num_samples=16)
    assert {"CLIP score (clip)", "Frechet distance (dino-28)"} <= results(run)[0]["metrics"].keys()

    scorer, pixels = ClipScorer(str(clip), CPU), np.array(load(captioned, DataConfig()).images[:1])
    inputs = scorer.processor(text=["bright left"], images=list(pixels), return_tensors="pt")
    for _ in range(2):  # a random model's cosine may be negative, which scores 0
        cosine = (scorer.model(**inputs).logits_per_image / scorer.model.logit_scale.exp()).item()
        assert scorer.score(pixels, ["bright left"]) == pytest.approx(max(0, 100 * cosine), abs=1e-3)
        scorer.model.text_projection.weight.data *= -1


def test_networks_stored_in_bf16_are_run_in_float32(digits, tmp_path):
    import transformers

    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    network = transformers.Dinov2Model(config).bfloat16()
    network.save_pretrained(tmp_path / "bf16")
    network.float().save_pretrained(tmp_path / "float32")
    rows = np.arange(3)
    with torch.autocast("cpu", torch.bfloat16):
        features = load_extractor(str(tmp_path / "bf16"), CPU, 28).cached_features(digits, rows)
    expected = load_extractor(str(tmp_path / "float32"), CPU, 28).features(digits.images[rows])
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-6)

    clip = write_text_encoder(tmp_path / "clip", "clip")
    transformers.CLIPModel.from_pretrained(clip).bfloat16().save_pretrained(clip)
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(), word_tokenizer()).save_pretrained(clip)
    assert ClipScorer(str(clip), CPU).model.dtype == torch.float32


def test_features_are_taken_without_tf32_which_is_then_put_back(digits, request):
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    for backend in backends:
        request.addfinalizer(functools.partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = "tf32"
    seen = []

    def embed(images):
        seen.extend(backend.fp32_precision for backend in backends)
        return images.flatten(1)

    Extractor("probe", CPU, embed).features(digits.images[:1])
    assert seen == ["ieee", "ieee"]
    assert [backend.fp32_precision for backend in backends] == ["tf32", "tf32"]


def test_standard_inception_loads_from_a_local_copy(digits, tmp_path, monkeypatch):
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    with monkeypatch.context() as patch:  # random weights under the standard names
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    torch.save(network.state_dict(), tmp_path / "weights.pth")
    extractor = load_extractor("inception", CPU, weights=tmp_path / "weights.pth")
    features = extractor.features(digits.images[:1])
    assert torch.equal(features, network(torch.tensor(digits.images[:1, None, ..., 0]).expand(-1, 3, -1, -1))[0])
    score = distances.inception_score(features.expand(10, -1), extractor)
    assert score == {"Inception score": pytest.approx(1)}  # the least, for pictures that are all alike
    with pytest.raises(UserError, match="--inception_weights"):
        load_extractor("inception", CPU, weights=tmp_path / "absent.pth")


def test_timm_features_keep_their_own_name(digits, hub):
    import timm
    from hub_server import Repository
    from safetensors.torch import save

    model = timm.create_model("test_resnet")
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    hub.repos["timm/small"] = Repository(private=False)
    hub.repos["timm/small"].commit(
        {"config.json": json.dumps(config).encode(), "model.safetensors": save(model.state_dict())}
    )
    extractor = load_extractor("timm/small", CPU, 32)
    assert extractor.name == "timm/small-32" and extractor.features(digits.images[:3]).shape == (3, model.num_features)


def test_classify(trained, shapes, capsys):
    files = [shapes / "right" / "0.png", shapes / "left" / "3.png"]
    mmdit("classify", trained, *files)
    assert capsys.readouterr().out == f"{files[0]}\tright\n{files[1]}\tleft\n"
    mmdit("classify", trained, data=shapes, trials=4)
    assert "Accuracy: 1.000 (40 of 40" in capsys.readouterr().out


@pytest.mark.parametrize("trials", [5, 16])
def test_dropping_classes_early_keeps_the_right_one(trials, digits):
    """For the exact denoiser of a Gaussian around each class's mean, the best class is that of the nearest mean."""
    images = to_unit(digits.images) * 2 - 1
    means = torch.stack([images[digits.conditions == label].mean(0) for label in range(10)])
    pipe = tiny_pipeline(sample_size=28, in_channels=1, class_names=digits.class_names)

    def denoise(hidden_states, timestep, class_labels, **options):
        signal, noise = pipe.transformer.noise_levels(timestep)
        centred = hidden_states - signal * means[class_labels]
        velocity = (noise - signal / 4) / (signal**2 / 4 + noise**2) * centred - means[class_labels]
        return Transformer2DModelOutput(sample=velocity)

    pipe.transformer.forward = denoise
    found = best_classes(pipe, (images[::50] + 1) / 2, trials, batch_size=47)
    nearest = torch.cdist(images[::50].flatten(1), means.flatten(1)).argmin(1)
    assert len(nearest.unique()) == 10 and (found == nearest).float().mean() > 0.93
