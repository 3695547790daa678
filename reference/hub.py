"""Pretrained weights from the Hugging Face Hub. A file that is cached costs no request."""

from pathlib import Path

WEIGHTS = "model.safetensors"
PATIENCE = 5  # seconds


def weights_file(repository: str, revision: str | None = None) -> Path:
    """The name of its folder is the revision."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, WEIGHTS, revision=revision), str):
        return Path(cached)
    url = hf_hub_url(repository, WEIGHTS, revision=revision)
    try:
        get_hf_file_metadata(url, timeout=PATIENCE)  # the download would retry for a minute
        return Path(hf_hub_download(repository, WEIGHTS, revision=revision))
    except Exception as error:  # the HTTP client's own errors pass through, and the client differs between releases
        raise OSError(f"{url} could not be fetched: {str(error).strip() or type(error).__name__}") from error
