"""Sends a published folder to the Hub, under huggingface_hub's own login."""

from pathlib import Path

import httpx2
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from execubench.errors import ExecubenchError
from execubench.hub.client import translate


def upload_dataset(folder: Path, repo: str) -> str:
    api = HfApi()
    try:
        address = api.create_repo(repo, repo_type="dataset", private=True, exist_ok=True)
        api.upload_folder(repo_id=address.repo_id, repo_type="dataset", folder_path=folder)
    except (HfHubHTTPError, HFValidationError, OfflineModeIsEnabled, httpx2.HTTPError) as error:
        why = (
            "That is no repository name."
            if isinstance(error, HFValidationError)
            else translate(error, repo, "so nothing was sent")
        )
        raise ExecubenchError(f"{why} The folder is whole: send it with `hf upload --repo-type dataset`.") from None
    return str(address)
