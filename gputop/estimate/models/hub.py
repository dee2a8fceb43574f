"""Fetch a small file or the headers of a model on the Hugging Face Hub, through its own client, cache and settings."""

import logging
from pathlib import Path

from gputop.errors import GputopError, SourceError
from gputop.estimate.models.files import MAX_JSON_BYTES, too_large_error
from gputop.estimate.models.safetensors import Tensor

TIMEOUT_S = 10
_MODEL_FORMS = (
    "MODEL is a Hugging Face id, a folder, a config.json, a safetensors file, a size such as 7b or file.py:function."
)


def fetch(model_id: str, filename: str) -> Path | None:
    """Download a file of a model and return its path, or None if the model has no such file.

    If the Hub does not answer or refuses, a copy in the local cache is used.
    """
    import huggingface_hub as hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    try:
        # Asking first gives the size, and fails at once where a download would go on trying for half a minute.
        metadata = hub.get_hf_file_metadata(hub.hf_hub_url(model_id, filename), timeout=TIMEOUT_S)
        if (metadata.size or 0) <= MAX_JSON_BYTES:
            return Path(hub.hf_hub_download(model_id, filename, etag_timeout=TIMEOUT_S))
    except errors.HFValidationError:
        raise GputopError("unknown-model", f"There is no file or folder {model_id!r}. {_MODEL_FORMS}") from None
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the errors of its HTTP library, which differs by version, share no narrower base
        if isinstance(cached := hub.try_to_load_from_cache(model_id, filename), str):
            return Path(cached)
        raise _download_error(model_id, error) from None
    raise too_large_error(f"The {filename} of {model_id}")


def _download_error(model_id: str, error: Exception) -> GputopError:
    """Translate an error of the Hub's client into one that tells the user the cause and what to do."""
    from huggingface_hub import constants, errors

    instead = "Give its config.json, or a size such as 7b."
    if isinstance(error, errors.GatedRepoError):
        access = f"Accept its terms at {constants.ENDPOINT}/{model_id} and set HF_TOKEN"
        return GputopError("gated-model", f"{model_id} is gated. {access}; or {instead.lower()}")
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404):
        problem = f"{model_id} is not a local file or folder, nor a model that the Hugging Face Hub lets you see"
        return GputopError("unknown-model", f"{problem}. Check the name, or set HF_TOKEN if it is private.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    elif status:
        cause = f"it answered {status}"
    else:
        cause = str(error).partition("\n")[0].rstrip(".") or "no answer"
    problem = f"{model_id} is neither here nor in the cache, and the Hugging Face Hub cannot be reached ({cause})"
    return SourceError("no-network", f"{problem}. {instead}")


def fetch_tensors(model_id: str) -> dict[str, Tensor]:
    """Return the tensors that the headers of the model's safetensors files list, or none if they cannot be had."""
    import huggingface_hub as hub

    try:
        files = hub.get_safetensors_metadata(model_id).files_metadata.values()
    except Exception:  # its errors share no narrower base, and the caller can do without the tensors
        return {}
    return {name: Tensor(info.dtype, tuple(info.shape)) for file in files for name, info in file.tensors.items()}
