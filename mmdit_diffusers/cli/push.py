"""`mmdit push`: upload a saved pipeline or autoencoder."""

from ..errors import UserError
from ..hub import card
from ..hub.adapter import is_adapter_alone
from ..hub.files import AUTOENCODER_WEIGHTS, is_pipeline
from ..hub.push import Repo
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import ADAPTER, folder_copies, read_adapter, variant_of, weight_files
from ..pretrained import load_vae
from .flags import PushFlags


def check_loads(flags: PushFlags) -> None:
    """What does not load here would not load for anyone else."""
    folder = flags.folder
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    if not is_pipeline(folder) and (folder / AUTOENCODER_WEIGHTS).is_file():
        load_vae(str(folder))
        return
    if is_adapter_alone(folder):  # its base may be many gigabytes
        read_adapter(folder / ADAPTER)
        return
    variants = (variant_of(path.name) for path in weight_files(folder / "transformer"))
    MMDiTPipeline.from_pretrained(folder, variant=next(variants, None) or None)


def run(flags: PushFlags) -> None:
    check_loads(flags)
    repo = Repo(flags.hub_model_id, flags.hub_public, flags.hub_token, flags.allow_copies)
    repo.check_copies(folder_copies(flags.folder))  # before an empty public repo is made
    if flags.license:
        repo.check_license(flags.license)
        card.set_license(flags.folder, flags.license)
    repo.prepare(print)
    print(f"Pushed: {repo.push(flags.folder)}")
