import pytest
import torch
from PIL import Image, ImageOps

from orchestrator.providers.local.built_in.torchscript import TorchScript
from tests.models import scripts
from tests.models.helpers import Request, alone, difference, loaded, mask_of, photo, refusal

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


@pytest.fixture
def load(tmp_path):
    def load(module, traced_with=None, **options):
        return loaded(TorchScript, scripts.save(module, tmp_path, traced_with), **options)

    return load


def test_each_request_gets_its_own_image_whatever_its_size(inverting_script):
    inputs = [photo(1), photo(2, size=(33, 17)), photo(3)]
    results = loaded(TorchScript, inverting_script).generate([Request(inputs=[i]) for i in inputs])
    for image, result in zip(inputs, results, strict=True):
        assert difference(result, ImageOps.invert(image)) == 0


def test_the_path_may_start_at_home(inverting_script, monkeypatch):
    monkeypatch.setenv("HOME", str(inverting_script.parent))
    model = loaded(TorchScript, f"~/{inverting_script.name}")
    hidden = Image.new("RGBA", (4, 4), (255, 0, 0, 0))
    assert alone(model, Request(inputs=[hidden])).getpixel((0, 0)) == (0, 0, 0)


def test_a_traced_module_with_a_mask(load):
    model = load(scripts.Erase(), traced_with=(torch.rand(1, 3, 8, 8), torch.rand(1, 1, 8, 8)))
    box, expected = (0, 0, 20, 10), photo()
    expected.paste("black", box)
    erased, unmasked = model.generate(
        [Request(inputs=[photo()], mask=mask_of(box)), Request(inputs=[photo()])]
    )
    assert difference(erased, expected) == 0
    assert "needs one mask" in str(unmasked)


def test_an_optional_mask(load):
    batch = [Request(inputs=[photo()], mask=mask) for mask in (None, mask_of((0, 0, 64, 64)))]
    inverted, erased = load(scripts.EraseOrInvert()).generate(batch)
    assert difference(inverted, ImageOps.invert(photo())) == 0
    assert erased.getbbox() is None


def test_the_range_holds_for_inputs_and_outputs(load):
    request = Request(inputs=[Image.new("RGB", (4, 4), (0, 200, 255))])
    assert alone(load(scripts.Rectify(), range=[-1, 1]), request).getpixel((0, 0)) == (
        128,
        200,
        255,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_noise_follows_the_seed(load, dtype):
    model = load(scripts.Gan().to(dtype), noise=[16])
    first, second = model.generate([Request(seed=1), Request(seed=2**63 - 1)])
    assert difference(first, second) > 10
    assert difference(second, alone(model, Request(seed=2**63 - 1))) <= 1
    assert "takes no input image" in refusal(model, Request(inputs=[photo()]))


def test_prompts_and_seeds_give_texts(load):
    model = load(scripts.Echo())
    assert model.generate([Request("a", seed=1), Request("b", seed=2)]) == ["a 1!", "b 2!"]
    assert refusal(model, Request("")) == "say something"


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_channels(load, channels, mode):
    assert alone(load(scripts.Channels(channels)), Request(inputs=[photo()])).mode == mode


@pytest.mark.parametrize(
    ("module", "message"), [(scripts.Channels(2), "not NCHW"), (scripts.Average(), "1 results")]
)
def test_an_output_of_the_wrong_shape_is_the_models_fault(load, module, message):
    with pytest.raises(RuntimeError, match=message):
        load(module).generate([Request(inputs=[photo()]), Request(inputs=[photo()])])


def test_nan_is_not_a_picture(load):
    batch = [Request(inputs=[image]) for image in (photo(), Image.new("RGB", (64, 64)))]
    good, bad = load(scripts.Normalise()).generate(batch)
    assert (good.size, bad.code) == ((64, 64), "bad_output")


def test_what_is_changed_or_ignored_is_told(load):
    request = Request(inputs=[photo(size=(128, 32))], negative_prompt="blur")
    assert alone(load(scripts.Invert(), max_pixels=1024), request).size == (64, 16)
    assert "scaled down to 64x16" in request.warnings
    assert "negative_prompt was ignored" in request.warnings


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "needs one input image"),
        ({"inputs": [photo(), photo()]}, "at most one"),
        ({"inputs": [photo()], "mask": mask_of((0, 0, 1, 1))}, "takes no mask"),
    ],
)
def test_bad_requests(inverting_script, parts, message):
    assert message in refusal(loaded(TorchScript, inverting_script), Request(**parts))


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (scripts.Scale(), {}, "nothing to give 'factor'.*may take"),
        (scripts.Pair(), {}, "does not fit.*must return"),
        (scripts.Echo(), {"noise": [4]}, "does not fit"),
        (scripts.Erase(), {"noise": [4]}, "nothing to give 'masks'"),
        (scripts.Invert(), {"range": [1, 1]}, "low to high"),
        (scripts.Invert(), {"rnage": [0, 1]}, "did you mean 'range'"),
    ],
)
def test_what_does_not_fit_fails_at_load(load, module, options, message):
    with pytest.raises(ValueError, match=message):
        load(module, **options)


def test_a_frozen_module_gets_the_type_of_its_weights(tmp_path):
    frozen = torch.jit.freeze(torch.jit.script(torch.nn.Conv2d(3, 3, 1).half().eval()))
    frozen.save(tmp_path / "half.pt")
    assert alone(loaded(TorchScript, tmp_path / "half.pt"), Request(inputs=[photo()])).size == (
        64,
        64,
    )


def test_plain_weights_are_not_taken_for_a_damaged_script(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=r"not written by torch\.jit\.save"):
        loaded(TorchScript, tmp_path / "weights.pt")
