import functools
import gc
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

from adapterctl.adapters.peft_layers import import_bitsandbytes
from tests.support.files import ROOT, Matrices, unavailable
from tests.support.hub import serving
from tests.support.zoo import Tiny

import_bitsandbytes()  # Before a test does, which would look for a kernel on the Hub.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
transformers.utils.logging.disable_progress_bar()
transformers.utils.logging.set_verbosity_error()
gc.set_threshold(1_000_000)  # As the command does.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADAPTERCTL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ADAPTERCTL_HOME", str(tmp_path_factory.mktemp("home") / "unused"))
        patch.delenv("ADAPTERCTL_DB", raising=False)
        yield


@pytest.fixture(autouse=True)
def _quick_collections():
    """Freeing a model takes a full collection. Looking through torch each time takes 0.4 s."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Each family's tiny base, made once. Do not write to it."""
    return functools.cache(lambda name: Tiny(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def llama(tiny):
    return tiny("llama")


@pytest.fixture
def matrices(tmp_path):
    return Matrices(tmp_path / "base")


@pytest.fixture
def adapter(matrices, tmp_path):
    matrices.adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(llama, tmp_path):
    """A loopback Hub that has the tiny Llama as org/base. Run commands with its `env`."""
    with serving(tmp_path) as server:
        server.publish("org/base", llama.folder)
        yield server


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        unavailable("../shared/data")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """Download a model from the Hub, and return its id."""
    from huggingface_hub import hf_hub_download

    def fetch(name):
        try:
            hf_hub_download(name, "model.safetensors")
        except Exception as error:
            unavailable(f"{name} from the Hub ({type(error).__name__})")
        return name

    return fetch
