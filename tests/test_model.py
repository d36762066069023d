import pytest
import torch
from helpers import seeded, tiny_model

from mmdit_diffusers import MMDiTTransformer2DModel
from mmdit_diffusers.convert import TUTORIAL_CONFIG
from mmdit_diffusers.modeling_mmdit import Layouts

VARIANTS = {
    "classes": {},
    "unconditional": {"class_names": None},
    "dit": {"dual_stream": False},
    "text": {"text_dim": 6, "qk_norm": True},
    "pooled dit": {"text_dim": 6, "dual_stream": False},
    "sd3.5": {"text_dim": 6, "pooled_dim": 5, "qk_norm": True, "dual_attention_layers": [0]},
    "tutorial": {"shared_attention": True, "position_table_size": [4, 4], "output_modulation": False},
    "detail": {"conv_channels": 4, "data_std": 0.5, "patch_size": 4},
    "local": {"conv_channels": 4, "data_std": 0.5, "gaussian_head": True, "pixel_range": True, "mlp_kernel_size": 3},
    "upsampler": {"upsample_from": [4, 4], "data_std": 0.5, "conv_channels": 4, "gaussian_head": True},
    "distilled": {"jump_embedding": True},
    "layouts": {"num_layouts": 4},
    "one block": {"num_layers": 1},
}


def inputs(config, size=(8, 8)):
    def noise(*shape):
        return torch.randn(shape, generator=seeded())

    call = {"hidden_states": noise(2, config.in_channels, *size), "timestep": torch.tensor([100.0, 900.0])}
    call |= {"class_labels": torch.tensor([0, 3])} if config.class_names else {}
    if config.text_dim:
        call |= {
            "encoder_hidden_states": noise(2, 3, 6),
            "encoder_attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]]),
        }
    call |= {"pooled_projections": noise(2, 5)} if config.pooled_dim else {}
    call |= {"control": noise(2, 3, 4, 4)} if config.upsample_from else {}
    return call | ({"jump": torch.tensor([50.0, 500.0])} if config.jump_embedding else {})


@pytest.fixture(params=VARIANTS)
def model(request):
    return tiny_model(**VARIANTS[request.param])


def test_every_parameter_gets_a_gradient(model):
    model(**inputs(model.config)).sample.square().sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []


def test_saving_and_loading_keep_the_output(model, tmp_path):
    model.save_pretrained(tmp_path)
    call = inputs(model.config)
    assert torch.equal(
        MMDiTTransformer2DModel.from_pretrained(tmp_path)(**call).sample, model(**call, return_dict=False)[0]
    )


def test_a_sample_does_not_depend_on_its_batch(model):
    call = inputs(model.config)
    torch.testing.assert_close(
        model(**{key: value[1:] for key, value in call.items()}).sample, model(**call).sample[1:]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(model, dtype):
    call = inputs(model.config)
    expected = model(**call).sample
    torch.testing.assert_close(model.to(dtype)(**call).sample, expected, atol=0.03, rtol=0.03)


def test_gradient_checkpointing_gives_the_same_gradients(model):
    def gradients():
        return torch.autograd.grad(model(**inputs(model.config)).sample.square().sum(), list(model.parameters()))

    expected = gradients()
    model.enable_gradient_checkpointing()
    torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize("variant", ["classes", "local", "layouts"])
@pytest.mark.parametrize(("channels", "size", "patch"), [(1, (8, 12), 4), (16, (7, 9), 2), (5, (9, 6), 3)])
def test_any_channels_and_size(channels, size, patch, variant):
    model = tiny_model(in_channels=channels, sample_size=size, patch_size=patch, **VARIANTS[variant])
    assert model(**inputs(model.config, size)).sample.shape == (2, channels, *size)


def test_blocks_start_as_the_identity_and_the_output_at_zero():
    model = MMDiTTransformer2DModel(class_names=["a", "b", "c"], sample_size=8)
    image, text = torch.randn(2, 4, 128), torch.randn(2, 2, 128)
    torch.testing.assert_close(
        model.blocks[0](image, text, torch.randn(2, 1, 128), None, 2), (image, text), atol=0, rtol=0
    )
    assert not model(**inputs(model.config)).sample.any()


def test_an_mlp_reaches_the_neighbours_in_the_picture_not_in_the_sequence():
    stream, tokens = tiny_model(mlp_kernel_size=3).blocks[0].image, torch.randn(1, 3 * 5, 16, requires_grad=True)
    _, terms = stream.begin(tokens, torch.randn(1, 1, 16))
    stream.finish(tokens, torch.zeros_like(tokens), terms, rows=3)[0, 4].sum().backward()
    assert tokens.grad[0].any(1).nonzero().flatten().tolist() == [3, 4, 8, 9]


def test_a_layout_is_recalled_by_its_outline_whatever_the_colours_and_size():
    layouts = Layouts(count=2, channels=3, width=4)
    pictures = torch.zeros(2, 3, 16, 16)
    pictures[0, :, 4:6] = pictures[1, :, :, 4:6] = 1
    layouts.outlines.data = (pictures - pictures.mean()).flatten(1)
    tinted = 0.3 * pictures + torch.tensor([0.5, -0.5, 0]).view(3, 1, 1)
    weights = layouts.recall(torch.nn.functional.interpolate(tinted, (48, 32)), torch.zeros(2, 4))
    torch.testing.assert_close(weights, torch.eye(2), atol=1e-3, rtol=0)


def test_a_layouts_patches_keep_their_places_in_a_picture_of_another_shape():
    layouts = Layouts(count=1, channels=1, width=1)
    layouts.patches.data.view(8, 8)[0, 4:] = 1  # the right half of the top row
    tokens, _ = layouts(torch.zeros(1, 1, 16, 4), torch.zeros(1, 1), rows=16, columns=4)
    assert tokens.flatten().nonzero().flatten().tolist() == [2, 3, 6, 7]


def clean_image(model, noisy, timestep, **call):
    """What the model's output says that the picture is."""
    (signal, noise), output = model.noise_levels(timestep), model(noisy, timestep, **call).sample
    return (noisy - noise * output) / (1 if model.config.prediction_type == "flow_prediction" else signal)


@pytest.mark.parametrize("prediction_type", ["flow_prediction", "epsilon"])
@pytest.mark.parametrize("upsampler", [False, True])
def test_a_gaussian_head_gives_the_posterior_mean_of_its_gaussian(prediction_type, upsampler):
    config = {"prediction_type": prediction_type, "upsample_from": [4, 4] if upsampler else None}
    model = MMDiTTransformer2DModel(8, 1, 2, 1, conv_channels=4, data_std=0.5, gaussian_head=True, **config)
    model.head.out.bias.data = torch.tensor([0.3, -1.0]).repeat_interleave(4)
    noisy, timestep = torch.randn(3, 1, 8, 8, generator=seeded()), torch.tensor([10.0, 300.0, 700.0])
    call = {"control": torch.full((3, 1, 4, 4), 0.2)} if upsampler else {}
    (signal, noise), mean, precision = model.noise_levels(timestep), 0.5 if upsampler else 0.3, (torch.e / 0.5) ** 2
    expected = (precision * mean + signal * noisy / noise**2) / (precision + (signal / noise) ** 2)
    torch.testing.assert_close(clean_image(model, noisy, timestep, **call), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prediction_type", ["flow_prediction", "epsilon"])
def test_pixel_range_clips_the_clean_image_and_lets_the_gradient_through(prediction_type):
    free, bounded = (tiny_model(prediction_type=prediction_type, pixel_range=on) for on in (False, True))
    noisy, timestep = torch.randn(3, 3, 8, 8, generator=seeded()), torch.tensor([10.0, 300.0, 700.0])
    wild, tame = clean_image(free, noisy, timestep), clean_image(bounded, noisy, timestep)
    assert wild.max() > 1.5 and wild.min() < -1.5
    torch.testing.assert_close(tame, wild.clamp(-1, 1), atol=1e-4, rtol=0)
    (wild + tame).sum().backward()
    torch.testing.assert_close(bounded.output.bias.grad, free.output.bias.grad)
    assert bounded(noisy, 0).sample.isfinite().all()


def test_the_exact_gelu_stands_in_for_tanhs_only_where_rounding_hides_it():
    x, gelu = torch.linspace(-6, 6, 999), tiny_model(gelu_approximation="tanh").blocks[0].image.mlp[1]
    assert torch.equal(gelu(x), torch.nn.functional.gelu(x, approximate="tanh"))
    torch.testing.assert_close(gelu(x.bfloat16()).float(), gelu(x.bfloat16().float()), atol=5e-4, rtol=2**-8)


@pytest.mark.parametrize("config", [{"mlp_kernel_size": 2}, {"mlp_kernel_size": -1}, {"gaussian_head": True}])
def test_an_impossible_config_names_its_key(config):
    with pytest.raises(ValueError, match=next(iter(config))):
        tiny_model(**config)


def test_the_label_enters_as_tokens_and_as_modulation():
    model = tiny_model()
    cond, tokens = model.embed_labels(torch.zeros(2, 16), torch.tensor([0, 1]))
    assert not torch.equal(cond[0], cond[1]) and not torch.equal(tokens[0], tokens[1])


def test_no_label_is_the_null_label():
    model, x = tiny_model(), torch.randn(1, 3, 8, 8)
    assert torch.equal(model(x, 500).sample, model(x, torch.tensor([500]), class_labels=torch.tensor([3])).sample)


@pytest.mark.parametrize(("dual_stream", "millions"), [(True, 16.6), (False, 10.0)])
def test_sizes_of_the_articles_models(dual_stream, millions):
    """The article counts 17.4M for its MMDiT, of which 0.8M in the last block never get a gradient."""
    shape = {"sample_size": 28, "in_channels": 1, "position_table_size": [7, 7], "class_names": list("0123456789")}
    with torch.device("meta"):
        model = MMDiTTransformer2DModel(**TUTORIAL_CONFIG, **shape, dual_stream=dual_stream)
    assert round(model.num_parameters() / 1e6, 1) == millions


def test_attention_backends_agree_with_the_explicit_products():
    model = tiny_model(text_dim=6).to(torch.bfloat16)
    call = inputs(model.config)
    expected = model(**call).sample
    model.set_attention_backend("_native_math")
    assert {processor._attention_backend.value for processor in model.attn_processors.values()} == {"_native_math"}
    torch.testing.assert_close(model(**call).sample, expected, atol=0.02, rtol=0.02)


def test_a_variant_grows_learned_positions_and_a_jump_changes_nothing_at_first():
    model = tiny_model(position_table_size=[4, 4])
    assert model.variant([16, 8]).positions.shape == (8, 4, 16)
    call = inputs(model.config)
    assert torch.equal(model.variant([8, 8], True)(**call, jump=torch.ones(2)).sample, model(**call).sample)
