import atexit
import os
import shutil
import tempfile

import pytest
from hub_server import WRITE_TOKEN, Hub

# The Hub client reads these as it is imported. From here on, no test can reach the real Hub or the user's caches.
HUB, HOME = Hub(), tempfile.mkdtemp(prefix="mmdit-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "ACCELERATE_"))]:
    del os.environ[name]
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=f"{HOME}/hf",
    HF_TOKEN=WRITE_TOKEN,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MMDIT_CACHE=f"{HOME}/cache",
    OMP_NUM_THREADS="1",
    ACCELERATE_USE_CPU="true",  # but for the `gpu` fixture
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
)

import helpers  # noqa: E402
import stand_in  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def hub():
    HUB.faults.clear()
    HUB.requests.clear()
    return HUB


@pytest.fixture
def graphs_on_cpu(monkeypatch):
    stand_in.install(monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    """The device for tests of the CUDA path: a GPU, or else the CPU with stand-ins for what it lacks."""
    if not stand_in.torch.cuda.is_available():
        stand_in.install(monkeypatch)
        stand_in.install_quick_compiler(monkeypatch)
        return "cpu"
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    return "cuda"


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """What released versions wrote, by format. Copy it before changing it."""
    folders = {version: tmp_path_factory.mktemp(f"format-{version}") for version in (1, 2, 3)}
    for version, folder in folders.items():
        shutil.unpack_archive(helpers.ROOT / "tests" / "stored" / f"format-{version}.tar.xz", folder)
    return folders


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Class folders of 8-pixel images: bright on the left, or on the right."""
    return helpers.write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    return helpers.write_shapes(tmp_path_factory.mktemp("captioned"), captions=True)


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A finished run that has really learnt `shapes`. Copy it before changing it."""
    return helpers.train(tmp_path_factory.mktemp("trained"), shapes, steps=120, train_batch_size=16, previews=True)


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return helpers.write_text_encoder(tmp_path_factory.mktemp("t5"), "t5")


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae")
    helpers.tiny_vae().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def with_layouts(tmp_path_factory):
    """A --model_config, since the tests' pictures are too small to be given layouts unasked."""
    path = tmp_path_factory.mktemp("config") / "model.yaml"
    path.write_text("num_layouts: 4")
    return path


@pytest.fixture(params=["classes", "ddpm", "text", "latents", "upsampler", "vae", "distilled", "lora"])
def kind(request):
    """The flags of each kind of run."""
    get = request.getfixturevalue
    return {
        "classes": lambda: {"random_flip": True, "augment": 0.5, "model_config": get("with_layouts")},
        "ddpm": lambda: {"objective": "ddpm"},
        "text": lambda: {"train_data_dir": get("captioned"), "text_encoder": get("t5")},
        "latents": lambda: {"vae": get("vae"), "random_flip": True, "augment": 0.5},
        "upsampler": lambda: {"upsample_from": 4},
        "vae": lambda: {"objective": "vae"},
        "distilled": lambda: {"distill_from": get("trained")},
        "lora": lambda: {"pretrained_model_name_or_path": get("trained"), "rank": 2, "augment": 0.5},
    }[request.param]()
