import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from helpers import draw, seeded, tiny_pipeline, tiny_vae, write_text_encoder
from PIL import Image

from mmdit_diffusers import MMDiTPipeline, MMDiTTransformer2DModel
from mmdit_diffusers.evaluation.classification import best_classes
from mmdit_diffusers.pipeline_mmdit import decode_latents, encode_images
from mmdit_diffusers.pretrained import load_text_encoder

STD = 0.25
KINDS = ["flow_prediction", "epsilon"]


def gaussian_pipeline(scheduler, prediction_type="flow_prediction"):
    """A new, preconditioned model is the exact denoiser of N(0, STD^2), whose flow ends at STD times its noise."""
    model = MMDiTTransformer2DModel(8, 1, 8, 1, 1, 4, data_std=STD, prediction_type=prediction_type)
    pipe = MMDiTPipeline(model, scheduler)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def any_pipeline(prediction_type, latent):
    scheduler = (diffusers.DDIMScheduler if prediction_type == "epsilon" else diffusers.DPMSolverMultistepScheduler)()
    return tiny_pipeline(
        scheduler,
        tiny_vae() if latent else None,
        prediction_type=prediction_type,
        in_channels=4 if latent else 3,
        data_std=0.5,
    )


@pytest.mark.parametrize("shift", [1.0, 3.0])
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_euler_steps_follow_the_closed_form_with_the_shift_applied_once(shift, steps):
    noise = torch.randn(2, 1, 8, 8, generator=seeded())
    grid = np.linspace(1, 0, steps + 1)
    sigmas, expected = shift * grid / (1 + (shift - 1) * grid), noise
    for now, after in itertools.pairwise(sigmas):
        velocity = expected * (now - (1 - now) * STD**2) / ((1 - now) ** 2 * STD**2 + now**2)
        expected = expected + (after - now) * velocity
    pipe = gaussian_pipeline(diffusers.FlowMatchEulerDiscreteScheduler(shift=shift))
    torch.testing.assert_close(draw(pipe, latents=noise, num_inference_steps=steps, output_type="latent"), expected)


@pytest.mark.parametrize(
    ("name", "prediction_type", "steps", "options"),
    [
        ("FlowMatchEulerDiscrete", "flow_prediction", 200, {"use_dynamic_shifting": True}),
        ("FlowMatchHeunDiscrete", "flow_prediction", 20, {}),
        ("UniPCMultistep", "flow_prediction", 40, {}),
        ("DPMSolverMultistep", "flow_prediction", 40, {"use_karras_sigmas": True}),
        ("DDIM", "epsilon", 250, {"beta_schedule": "scaled_linear", "prediction_type": "v_prediction"}),
        ("DPMSolverMultistep", "epsilon", 150, {}),
        ("UniPCMultistep", "epsilon", 150, {}),
    ],
)
def test_swapped_schedulers_are_set_right(name, prediction_type, steps, options):
    pipe = gaussian_pipeline(diffusers.FlowMatchEulerDiscreteScheduler(), prediction_type)
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config, **options)
    noise = torch.randn(1, 1, 8, 8, generator=seeded())
    result = draw(pipe, latents=noise, num_inference_steps=steps, output_type="latent")
    torch.testing.assert_close(result, STD * noise, rtol=0.04, atol=1e-3)


@pytest.mark.parametrize("name", ["UniPCMultistep", "DPMSolverMultistep", "FlowMatchHeunDiscrete"])
def test_a_swapped_scheduler_keeps_the_shift(name):
    pipe = gaussian_pipeline(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    pipe.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(pipe.scheduler.config)
    draw(pipe, num_inference_steps=2)
    assert pipe.scheduler.sigmas[1].item() == pytest.approx(0.75, abs=2e-3)


def test_the_shift_also_survives_a_swap_from_the_default_to_euler():
    pipe = gaussian_pipeline(diffusers.DPMSolverMultistepScheduler(flow_shift=3.0))
    draw(pipe)
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(pipe.scheduler.config)
    draw(pipe, num_inference_steps=2)
    assert pipe.scheduler.sigmas.tolist() == [1, 0.75, 0]


@pytest.mark.parametrize(
    ("name", "prediction_type"),
    [("DDPM", "flow_prediction"), ("EulerDiscrete", "flow_prediction"), ("FlowMatchEulerDiscrete", "epsilon")],
)
def test_a_scheduler_of_the_other_process_is_refused(name, prediction_type):
    with pytest.raises(ValueError, match=f"{name}Scheduler cannot sample.*use one of"):
        gaussian_pipeline(getattr(diffusers, f"{name}Scheduler")(), prediction_type)()


def test_ddpm_sampling_is_algorithm_2():
    pipe = gaussian_pipeline(diffusers.DDPMScheduler(clip_sample=False, variance_type="fixed_large"), "epsilon")
    betas, generator = torch.linspace(1e-4, 0.02, 1000), seeded()
    kept, x = (1 - betas).cumprod(0), torch.randn(1, 1, 8, 8, generator=generator)
    for t in reversed(range(1000)):
        noise = (1 - kept[t]).sqrt() * x / (kept[t] * STD**2 + 1 - kept[t])
        x = (x - betas[t] / (1 - kept[t]).sqrt() * noise) / (1 - betas[t]).sqrt()
        x = x + betas[t].sqrt() * torch.randn(x.shape, generator=generator) if t else x
    torch.testing.assert_close(draw(pipe, num_inference_steps=1000, output_type="latent"), x, atol=1e-3, rtol=0)


def test_classes_by_id_or_name():
    pipe = tiny_pipeline()
    assert torch.equal(draw(pipe, class_labels=["dog", "7", 0]), draw(pipe, class_labels=torch.tensor([1, 2, 0])))
    assert torch.equal(draw(pipe), draw(pipe, class_labels=[0, 1, 2]))
    assert draw(pipe, class_labels="cat", num_images_per_prompt=2).shape == (2, 3, 8, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"class_labels": ["bird"]}, "'bird'.*0 to 2.*'cat', 'dog'"),
        ({"class_labels": [3]}, "Unknown class 3"),
        ({"class_labels": [7]}, "Unknown class 7"),
        ({"class_labels": [-1]}, "Unknown class -1"),
        ({"class_labels": [1.5]}, "Unknown class 1.5"),
        ({"class_labels": []}, "empty"),
        ({"height": 9}, "`height` 9.*multiple of 2"),
        ({"width": 0}, "`width` 0"),
        ({"width": 10**6}, "up to 512"),
        ({"prompt": "a cat"}, "pass `class_labels`"),
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"guidance_scale": 1e38}, "`guidance_scale` must be from 0 to 100"),
        ({"image": torch.full((3, 8, 8), float("nan"))}, r"in \[0, 1\]"),
        ({"image": []}, "list of images is empty"),
        ({"output_type": "jpeg"}, "output_type"),
        ({"generator": seeded(0, 1)}, "2 generators for 3 images"),
        ({"latents": torch.zeros(1, 3, 8, 8)}, "latents"),
        ({"strength": 0.5}, "need an `image`"),
        ({"image": torch.full((3, 8, 8), 255.0)}, r"in \[0, 1\]"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        tiny_pipeline()(**call)


def test_output_types_agree():
    pipe = tiny_pipeline()
    tensor = draw(pipe, height=6, width=12)
    assert tensor.shape == (3, 3, 6, 12) and tensor.min() >= 0 and tensor.max() <= 1
    (array,) = pipe(height=6, width=12, generator=seeded(), output_type="np", return_dict=False)
    assert np.array_equal(array, tensor.permute(0, 2, 3, 1))
    assert np.array_equal(np.stack(draw(pipe, height=6, width=12, output_type="pil")), (array * 255).round())
    assert torch.equal((draw(pipe, height=6, width=12, output_type="latent") / 2 + 0.5).clamp(0, 1), tensor)


def test_guidance_uses_the_null_label_on_all_channels():
    pipe = tiny_pipeline(in_channels=16)
    noise = torch.randn(1, 16, 8, 8)
    wanted, null = (pipe.transformer(noise, 1000, torch.tensor([label])).sample for label in (1, 3))
    result = draw(pipe, class_labels=1, latents=noise, guidance_scale=3, num_inference_steps=1, output_type="latent")
    torch.testing.assert_close(result, noise - (null + 3 * (wanted - null)))


def test_a_guidance_interval_saves_model_calls():
    pipe, sizes = tiny_pipeline(), []
    pipe.transformer.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    draw(pipe, class_labels=0, guidance_scale=2, guidance_interval=(0.4, 0.8))
    assert sizes == [1, 2, 2, 1]


@pytest.mark.parametrize("scheduler", [None, diffusers.DDPMScheduler()])
def test_one_image_of_a_batch_can_be_remade_alone(scheduler):
    pipe = tiny_pipeline(scheduler, data_std=0.5, prediction_type="epsilon" if scheduler else "flow_prediction")
    batch = draw(pipe, class_labels=[0, 1], num_images_per_prompt=2, generator=seeded(1, 2, 3, 4), guidance_scale=2)
    torch.testing.assert_close(
        draw(pipe, class_labels=1, generator=seeded(3), guidance_scale=2)[0], batch[2], atol=1e-4, rtol=0
    )


def test_a_large_batch_runs_in_slices_and_gives_the_same_images(monkeypatch):
    pipe, sizes, network = tiny_pipeline(), [], MMDiTTransformer2DModel.network
    monkeypatch.setattr(
        MMDiTTransformer2DModel, "network", lambda model, x, *rest: sizes.append(len(x)) or network(model, x, *rest)
    )
    call = {"num_images_per_prompt": 101, "guidance_scale": 2, "num_inference_steps": 1}
    sliced = draw(pipe, **call)
    pipe.transformer.register_forward_hook(lambda *_: None)  # someone's hook expects whole batches
    torch.testing.assert_close(draw(pipe, **call), sliced)
    assert sizes == [202, 202, 202, 606]


def test_a_callback_sees_each_step_and_can_change_or_stop_it():
    pipe, seen = tiny_pipeline(), []

    def callback(pipe, step, timestep, tensors):
        seen.append((step, timestep.item()))
        pipe._interrupt = step == 2
        return {"latents": torch.zeros_like(tensors["latents"])}

    assert not draw(pipe, callback_on_step_end=callback, output_type="latent").any()
    assert seen == [(0, 1000), (1, 750), (2, 500)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loading_in_half_precision_and_as_a_variant(dtype, tmp_path):
    pipe = any_pipeline("flow_prediction", latent=True)
    expected = draw(pipe)
    pipe.to(dtype).save_pretrained(tmp_path, variant="half")
    loaded = MMDiTPipeline.from_pretrained(tmp_path, dtype=dtype, variant="half")
    assert loaded.transformer.dtype == loaded.vae.dtype == dtype
    assert (draw(loaded) - expected).abs().mean() < 0.02


def test_progress_bar_config(capsys):
    pipe = tiny_pipeline()
    draw(pipe)
    assert capsys.readouterr().err == ""
    pipe.set_progress_bar_config(desc="drawing")
    draw(pipe)
    assert "drawing" in capsys.readouterr().err


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_offloading_keeps_the_images(offload, tmp_path):
    text = load_text_encoder(str(write_text_encoder(tmp_path, "clip")))
    pipe = tiny_pipeline(None, tiny_vae(), text, in_channels=4, text_dim=16, conv_channels=4, qk_norm=True)
    expected = draw(pipe, "left", guidance_scale=2)
    if torch.cuda.is_available() or "model" in offload:
        getattr(pipe, offload)(device="cuda" if torch.cuda.is_available() else "cpu")
    else:  # the same hooks; diffusers would name the device "cpu:0", on which accelerate fails for any model
        for model in (pipe.text_encoder, pipe.transformer, pipe.vae):
            accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=True)
        assert all(weight.is_meta for weight in pipe.transformer.parameters())
    torch.testing.assert_close(draw(pipe, "left", guidance_scale=2).cpu(), expected, atol=5e-3, rtol=0)


def test_from_pipe_and_passed_components(tmp_path):
    pipe = any_pipeline("flow_prediction", latent=True)
    assert torch.equal(draw(MMDiTPipeline.from_pipe(pipe)), draw(pipe))
    pipe.save_pretrained(tmp_path)
    loaded = MMDiTPipeline.from_pretrained(
        tmp_path, transformer=pipe.transformer, vae=pipe.vae, scheduler=diffusers.UniPCMultistepScheduler()
    )
    assert loaded.transformer is pipe.transformer and loaded.vae is pipe.vae
    assert draw(loaded).isfinite().all()


@pytest.mark.parametrize("regional", [False, True])
def test_compiles_as_one_graph_without_recompiling_and_saves_clean_keys(regional, tmp_path):
    pipe = tiny_pipeline(conv_channels=4, data_std=0.5)
    expected, graphs = draw(pipe, guidance_scale=2), []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if regional:
        pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=backend)
    else:
        pipe.transformer = torch.compile(pipe.transformer, fullgraph=True, backend=backend)
    torch.testing.assert_close(draw(pipe, guidance_scale=2), expected)
    assert len(graphs) == (2 if regional else 1)  # the last block differs from the others
    pipe.save_pretrained(tmp_path)
    assert torch.equal(draw(MMDiTPipeline.from_pretrained(tmp_path), guidance_scale=2), expected)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("prediction_type", KINDS)
class TestEditing:
    def test_strength_one_is_plain_generation(self, prediction_type, latent):
        pipe = any_pipeline(prediction_type, latent)
        assert torch.equal(draw(pipe, image=torch.rand(pipe.image_shape), strength=1.0), draw(pipe))

    def test_less_strength_stays_nearer_the_image(self, prediction_type, latent):
        pipe = any_pipeline(prediction_type, latent)
        image = torch.rand(1, *pipe.image_shape, generator=seeded(5))
        original = encode_images(pipe.vae, image * 2 - 1)
        call = {"image": image, "num_inference_steps": 20, "output_type": "latent"}
        errors = [(draw(pipe, **call, strength=strength) - original).square().mean() for strength in (0.05, 0.3, 1)]
        assert errors == sorted(errors) and errors[0] < errors[2] / 5

    def test_inpainting_leaves_unmasked_pixels_unchanged(self, prediction_type, latent):
        pipe = any_pipeline(prediction_type, latent)
        side = pipe.image_shape[1]
        pixels, mask = (
            np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8),
            np.zeros((side, side), bool),
        )
        mask[1:4, 3:] = True
        result = np.stack(
            draw(pipe, image=Image.fromarray(pixels), mask_image=Image.fromarray(mask), output_type="pil")
        )
        assert (result[:, ~mask] == pixels[~mask]).all() and (result[:, mask] != pixels[mask]).mean() > 0.9


def test_latents_are_shifted_and_scaled_one_way_and_back():
    vae, images = tiny_vae(), torch.rand(2, 3, 8, 8)
    mean = vae.encode(images).latent_dist.mean
    torch.testing.assert_close(encode_images(vae, images), (mean - 0.25) * 1.5)
    torch.testing.assert_close(decode_latents(vae, encode_images(vae, images)), vae.decode(mean).sample)


def test_a_vae_that_overflows_in_fp16_is_upcast():
    vae = tiny_vae()
    vae.decoder.conv_in.weight.data *= 2e5
    latents = 10 * torch.randn(1, 4, 4, 4)
    assert not vae.half().decode(latents.half()).sample.isfinite().all()
    assert decode_latents(vae, latents).isfinite().all() and vae.dtype == torch.float16
    with torch.autocast("cpu", torch.float16):
        assert decode_latents(vae.float(), latents).isfinite().all()


def test_decoding_goes_in_slices_whatever_the_batch(monkeypatch):
    monkeypatch.setattr("mmdit_diffusers.pipeline_mmdit.VAE_SLICE_PIXELS", 128)
    vae, sizes = tiny_vae(), []
    vae.decoder.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert len(decode_latents(vae, torch.randn(5, 4, 4, 4))) == 5 and sizes == [2, 2, 1]


@pytest.mark.parametrize("dual_stream", [True, False])
@pytest.mark.parametrize("prompt", ["left", ""])
def test_padding_is_masked(t5, prompt, dual_stream):
    pipe = tiny_pipeline(text=load_text_encoder(str(t5)), text_dim=16, dual_stream=dual_stream)
    call = {"guidance_scale": 3, "negative_prompt": "top side"}
    beside = draw(pipe, [prompt, "a bright right side on the top"], generator=seeded(0, 1), **call)
    torch.testing.assert_close(draw(pipe, prompt, **call)[0], beside[0])


def test_prompt_embeds_and_negative_prompts(t5):
    pipe = tiny_pipeline(text=load_text_encoder(str(t5)), text_dim=16)
    embeds, _ = pipe.encode_prompt("bright left")
    expected = draw(pipe, "bright left", guidance_scale=2)
    assert torch.equal(draw(pipe, prompt_embeds=embeds, guidance_scale=2), expected)
    assert not torch.equal(draw(pipe, "bright left", negative_prompt="top", guidance_scale=2), expected)
    torch.testing.assert_close(draw(pipe, "left", negative_prompt="left", guidance_scale=5), draw(pipe, "left"))


@pytest.mark.parametrize("scheduler", ["DPMSolverMultistep", "UniPCMultistep", "FlowMatchEulerDiscrete"])
def test_threads_share_a_pipeline(scheduler, t5):
    scheduler = getattr(diffusers, f"{scheduler}Scheduler")()
    pipe = tiny_pipeline(scheduler, tiny_vae(), load_text_encoder(str(t5)), text_dim=16, in_channels=4)
    in_step = threading.Barrier(2, timeout=30)

    def call(steps, meet=lambda: None):
        def callback(pipe, step, timestep, tensors):
            if step < 3:
                meet()
            if steps == 5 and step == 2:
                pipe._interrupt = True  # and the other call goes on

        return draw(pipe, "left " * steps, num_inference_steps=steps, callback_on_step_end=callback)

    expected = [call(5), call(9)]
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(call, [5, 9], [in_step.wait] * 2)), expected, atol=0, rtol=0)


def test_it_says_which_inputs_it_takes(t5):
    assert tiny_pipeline().inputs == ("class_labels",)
    assert tiny_pipeline(class_names=None).inputs == ()
    assert tiny_pipeline(text_dim=16).inputs == ("prompt_embeds",)
    text = load_text_encoder(str(t5))
    assert tiny_pipeline(text=text, text_dim=16, upsample_from=[4, 4]).inputs == ("prompt", "control_image")


def test_classifying_gives_an_upsampler_what_sampling_gives_it():
    pipe, seen = tiny_pipeline(upsample_from=[4, 4]), []
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["control"]), with_kwargs=True)
    draw(pipe, image=torch.full((3, 4, 4), 0.5), num_inference_steps=1)
    best_classes(pipe, torch.full((1, 3, 8, 8), 0.5), trials=8, batch_size=8)
    assert seen[0].std() == pytest.approx(0.1, rel=0.2)
    assert torch.cat(seen[1:]).std() == pytest.approx(0.1, rel=0.2)
