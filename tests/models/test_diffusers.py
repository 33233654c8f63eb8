import shutil

import diffusers
import peft
import pytest
import torch
from PIL import Image

from orchestrator.providers.local.built_in import pipelines
from orchestrator.providers.local.built_in.diffusers import Diffusers
from tests.models import tiny
from tests.models.helpers import (
    Request,
    alone,
    batch_sizes,
    difference,
    loaded,
    mask_of,
    photo,
    refusal,
)

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

DDPM = "google/ddpm-cifar10-32"
TASKS = ("text to image", "image to image", "inpainting")


@pytest.fixture(scope="module")
def folders(tiny_sd, tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    tiny.stable_diffusion_xl().save_pretrained(root / "sdxl")
    tiny.flux2_klein().save_pretrained(root / "klein")
    return {"sd": tiny_sd, "sdxl": root / "sdxl", "klein": root / "klein"}


@pytest.fixture
def sd(tiny_sd):
    return loaded(Diffusers, tiny_sd, steps=2)


@pytest.fixture
def klein(folders):
    return loaded(Diffusers, folders["klein"], max_pixels=128 * 128)


@pytest.fixture(params=["sd", "sdxl", "klein"])
def model(request, folders):
    return loaded(Diffusers, folders[request.param], steps=3)


def request_for(task, number=0, **params):
    return Request(
        "a fox " * (number + 1),
        seed=2**63 - 1 - number,
        inputs=[] if task == "text to image" else [photo(number)],
        mask=mask_of((0, 0, 32 + 8 * number, 64)) if task == "inpainting" else None,
        size="64x64",
        **params,
    )


def steps_run(request):
    return len(request.reports["progress"]) - 1


@pytest.mark.parametrize("task", TASKS)
def test_a_picture_is_the_same_alone_and_in_a_batch(model, task):
    negatives = [{}, {"negative_prompt": "blur"}, {"negative_prompt": ""}, {"negative_prompt": "x"}]
    batch = [request_for(task, number, **params) for number, params in enumerate(negatives)]
    together = model.generate(batch)
    for request, image in zip(batch, together, strict=True):
        assert difference(image, alone(model, request)) <= 1
    assert difference(together[0], together[2]) > 10


@pytest.mark.parametrize("task", TASKS)
def test_the_prompt_the_seed_and_the_input_all_count(model, task):
    batch = [request_for(task) for _ in range(4 if task != "text to image" else 3)]
    batch[1].prompt = "the sea"
    batch[2].seed = 5
    for request in batch[3:]:
        request.inputs = [photo(9)]
    first, *others = model.generate(batch)
    assert all(difference(first, other) > 1 for other in others)


@pytest.mark.parametrize("task", TASKS)
def test_a_batch_runs_once_without_its_bad_request(sd, task):
    rows = batch_sizes(sd.pipelines[task].unet.conv_in)
    batch = [request_for(task, 0), request_for(task, 1, steps=0), request_for(task, 2)]
    first, bad, last = sd.generate(batch)
    assert isinstance(bad, ValueError)
    assert first.size == last.size == (64, 64)
    assert set(rows) == {2 * 2}  # Guidance doubles them.


def test_a_scheduler_that_ignores_the_generator_still_follows_the_seed(klein):
    klein.pipelines["text to image"].scheduler.register_to_config(stochastic_sampling=True)
    batch = [request_for("text to image", number) for number in range(2)]
    assert difference(klein.generate(batch)[1], alone(klein, batch[1])) == 0


def test_the_tasks_share_their_weights(model):
    assert len({id(model.pipelines[task].vae) for task in TASKS}) == 1
    assert len({id(model.pipelines[task].text_encoder) for task in TASKS}) == 1


@pytest.mark.parametrize("size", [(64, 64), (75, 67), (400, 300)])
def test_inpainting_changes_only_what_is_white(folders, size):
    model = loaded(Diffusers, folders["sdxl"], steps=2)
    original = photo(size=size)
    original.putalpha(200)
    edited, kept = (0, 0, 30, size[1]), (30, 0, *size)
    image = alone(model, Request(inputs=[original], mask=mask_of(edited, size)))
    assert image.size == size
    assert difference(image.crop(kept), original.crop(kept)) == 0
    assert difference(image.crop(edited).convert("RGB"), original.crop(edited).convert("RGB")) > 50


def test_weights_made_for_inpainting_do_only_that(tmp_path):
    tiny.stable_diffusion(9, diffusers.StableDiffusionInpaintPipeline).save_pretrained(tmp_path)
    model = loaded(Diffusers, tmp_path, steps=2)
    assert "only inpainting" in refusal(model, Request())
    batch = [request_for("inpainting", number) for number in range(2)]
    assert difference(model.generate(batch)[1], alone(model, batch[1])) <= 1


def test_what_transparency_hides_is_white(sd):
    hidden = photo()
    hidden.putalpha(0)
    white = Image.new("RGB", (64, 64), "white")
    assert difference(*sd.generate([Request(inputs=[hidden]), Request(inputs=[white])])) <= 1


@pytest.mark.parametrize(
    ("request_", "size", "warning"),
    [
        (Request(), (64, 64), ""),
        (Request(size="99x70"), (96, 72), ""),
        (Request(size="1x1"), (64, 64), ""),
        (Request(size="99999x99999"), (128, 128), "too large"),
        (Request(size="99999x1"), (256, 64), "too large"),
        (Request(inputs=[photo(size=(96, 64))]), (96, 64), ""),
        (Request(inputs=[photo(size=(800, 600))]), (144, 112), "too large"),
        (Request(inputs=[photo(size=(96, 64))], size="64x128"), (64, 128), "cropped"),
    ],
)
def test_sizes(sd, request_, size, warning):
    assert alone(sd, request_).size == size
    assert warning in request_.warnings
    assert bool(warning) == bool(request_.warnings)


def test_references_may_be_several_and_of_any_size(klein):
    inputs = [photo(size=(90, 70)), photo(size=(20, 20))]
    both = alone(klein, Request(inputs=inputs))
    assert both.size == (96, 64)
    assert difference(both, alone(klein, Request(inputs=inputs[:1]))) > 1
    assert "takes 4" in refusal(klein, Request(inputs=[photo()] * 5))


def test_a_pipelines_refusal_is_for_that_request_alone(klein):
    batch = [Request(inputs=[photo(size=size)], size="64x64") for size in [(640, 64), (64, 64)]]
    thin, square = klein.generate(batch)
    assert isinstance(thin, ValueError)
    assert square.size == (64, 64)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"steps": "4"}, "'steps' is not valid"),
        ({"steps": True}, "'steps' is not valid"),
        ({"steps": 5000}, "less than or equal to 1000"),
        ({"guidance_scale": float("nan")}, "'guidance_scale' is not valid"),
        ({"strength": 0}, "'strength' is not valid"),
        ({"size": "0x0"}, "'size' is not valid"),
        ({"stepz": 4}, "did you mean 'steps'"),
        ({"num_images_per_prompt": 99}, "unknown param"),
        ({"clip_skip": "one"}, "refused clip_skip"),
        ({"clip_skip": 99}, "refused clip_skip"),
        ({"inputs": [photo(), photo()]}, "takes 1"),
    ],
)
def test_bad_requests(sd, params, message):
    assert message in refusal(sd, Request(**params))


def test_other_params_reach_the_pipeline(folders):
    model = loaded(Diffusers, folders["sdxl"], steps=2)
    image, _ = model.generate([Request(prompt_2="ink"), Request(seed=2, prompt_2="ink")])
    assert difference(image, alone(model, Request())) > 1


@pytest.mark.parametrize("strength", [0.1, 1 / 49, 0.75])
def test_a_low_strength_still_runs_a_step(sd, strength):
    request = Request(inputs=[photo()], steps=1, strength=strength)
    assert alone(sd, request).size == (64, 64)
    assert steps_run(request) == 1
    assert "steps was raised" in request.warnings


def test_a_turbo_model_takes_few_steps_and_no_guidance_unless_asked(tiny_sd, tmp_path):
    model = loaded(Diffusers, shutil.copytree(tiny_sd, tmp_path / "SD-Turbo"))
    usual = Request(negative_prompt="blur")
    guided = Request(negative_prompt="blur", steps=2, guidance_scale=3)
    model.generate([usual, guided])
    assert (steps_run(usual), steps_run(guided)) == (4, 2)
    assert "negative_prompt was ignored" in usual.warnings
    assert not guided.warnings


def test_klein_takes_four_steps_and_says_what_it_ignores(klein):
    request = Request(inputs=[photo()], negative_prompt="blur", guidance_scale=5, strength=0.5)
    alone(klein, request)
    assert steps_run(request) == 4
    for name in request.params:
        assert f"{name} was ignored" in request.warnings


def test_a_prompt_that_is_cut_short_gives_a_warning(sd, klein):
    for model, fitting, limit in [(sd, 75, 77), (klein, 493, 512)]:
        batch = [Request("x" * length, size="64x64") for length in (fitting, fitting + 1)]
        model.generate(batch)
        assert not batch[0].warnings
        assert f"cut to the {limit} tokens" in batch[1].warnings


def test_a_flagged_image_is_withheld(sd):
    pipeline = sd.pipelines["text to image"]
    pipeline.run_safety_checker = lambda images, *_: (images, [False, True])
    clean, flagged = sd.generate([Request(), Request()])
    assert clean.size == (64, 64)
    assert flagged.code == "content_policy"


def test_nan_is_not_a_picture(sd):
    sd.pipelines["text to image"].unet.conv_out.bias.data.fill_(torch.nan)
    assert alone(sd, Request()).code == "bad_output"


def test_progress_is_reported_and_not_printed(sd, capfd):
    request = Request("a secret " * 30, steps=4)
    alone(sd, request)
    assert request.reports["progress"] == [0, 0.25, 0.5, 0.75, 1]
    assert capfd.readouterr() == ("", "")


def test_a_batch_stops_only_when_all_of_it_is_cancelled(sd):
    rows = batch_sizes(sd.pipelines["text to image"].unet.conv_in)
    _, wanted = sd.generate([Request(steps=9, cancel_after=2), Request(steps=9)])
    assert len(rows) == 9
    sd.generate([Request(steps=9, cancel_after=2), Request(steps=9, cancel_after=3)])
    assert len(rows) == 9 + 3
    assert difference(alone(sd, Request(steps=9)), wanted) <= 1


def test_running_out_of_memory_leaves_a_narrow_model_usable(folders):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    model = loaded(Diffusers, folders["sdxl"], steps=2, dtype="bfloat16")
    before = alone(model, Request())
    model.pipelines["image to image"].vae.encoder.register_forward_hook(exhaust)
    with pytest.raises(torch.OutOfMemoryError):
        alone(model, Request(inputs=[photo()]))
    assert difference(alone(model, Request()), before) == 0


def test_a_lora_counts_as_much_as_its_scale(tiny_sd, sd, tmp_path):
    pipeline = tiny.stable_diffusion()
    pipeline.unet.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    pipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(pipeline.unet))
    full, none = (
        alone(loaded(Diffusers, tiny_sd, steps=2, lora=str(tmp_path), lora_scale=scale), Request())
        for scale in (1, 0)
    )
    plain = alone(sd, Request())
    assert difference(none, plain) <= 1 < difference(full, plain)


def test_the_dtype_on_a_gpu_suits_the_model(folders):
    chosen = [pipelines.best_dtype(str(folders[name]), "cuda", None) for name in ("sd", "klein")]
    assert chosen == ["float16", "bfloat16"]


def test_mistakes_in_the_configuration(tiny_sd, tmp_path):
    with pytest.raises(ValueError, match="did you mean 'offload'"):
        loaded(Diffusers, tiny_sd, ofload=True)
    with pytest.raises(ValueError, match="'float16' or 'bfloat16'"):
        loaded(Diffusers, tiny_sd, dtype="half")
    with pytest.raises(FileNotFoundError):
        loaded(Diffusers, tmp_path / "missing")


def test_an_unconditional_model_with_real_weights():
    model = loaded(Diffusers, DDPM)
    rows = batch_sizes(model.pipelines["text to image"].unet.conv_in)
    batch = [Request(seed=seed, steps=4) for seed in (1, 2)]
    first, second = model.generate(batch)
    assert rows == [2] * 4
    assert batch[0].reports["progress"] == [0, 0.25, 0.5, 0.75, 1]
    assert first.size == (32, 32)
    assert difference(first, second) > 10
    assert difference(second, alone(model, Request("other words", seed=2, steps=4))) <= 1
    assert "cannot do image to image" in refusal(model, Request(inputs=[photo()]))


def test_a_file_or_a_misspelt_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.safetensors").touch()
    with pytest.raises(ValueError, match="is one file"):
        loaded(Diffusers, "one.safetensors")
    with pytest.raises(FileNotFoundError, match="my models/sd does not exist"):
        loaded(Diffusers, "my models/sd")
