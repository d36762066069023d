from ..errors import UserError
from ..hub.push import Repo
from ..pipeline import MMDiTPipeline
from ..pretrained import load_vae
from .flags import PushFlags


def run(flags: PushFlags) -> None:
    if not flags.folder.is_dir():
        raise UserError(f"{flags.folder} is not a folder.")
    # What does not load here would not load for anyone else.
    is_autoencoder = (flags.folder / "config.json").exists()
    load_vae(str(flags.folder)) if is_autoencoder else MMDiTPipeline.from_pretrained(flags.folder)
    repo = Repo(flags.hub_model_id, flags.hub_public, flags.hub_token)
    repo.prepare()
    print(f"Pushed: {repo.push(flags.folder)}")
