"""This module fetches from the Hugging Face Hub.

A data set is named as `hf://datasets/OWNER/NAME[@REVISION][/FILE]`, and a package as `hf://kernels/OWNER/NAME[@REVISION]`.
"""

import logging
import re
from pathlib import Path
from urllib.parse import unquote

from opgauge.cases.packages import BUILD, CASE_FILES, METADATA, read_metadata
from opgauge.records.errors import OpgaugeError

log = logging.getLogger(__name__)

PREFIX = "hf://"
KERNELS = f"{PREFIX}kernels/"
CORPUS = "GPUMODE/backendbench_tests"
# The revision that BackendBench itself uses.
CORPUS_REVISION = "ca7b1361b162d1499cb22ea4ad589dae506ead5d"
MAIN_FILE, MAPPING_FILE = "backend_bench_problems.parquet", "operator_input_models_mapping.parquet"

# A pull request and a conversion have slashes in their names. In any other revision, a slash is written as %2F.
_REPOSITORY = r"(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?"
_ADDRESS = re.compile(rf"hf://datasets/{_REPOSITORY}(/(?P<file>.*))?")
_PACKAGE = re.compile(rf"hf://kernels/{_REPOSITORY}/?")
_REMEDIES = {
    403: "Check that your token may read it, and that no proxy blocks the Hub",
    429: "That is its rate limit. Try again later, or set HF_TOKEN for a higher one",
}


class _Unreachable(OpgaugeError):
    """This is raised for a file that is not in the cache, when the Hub gives no answer at all."""


def hub_files(source: str) -> list[Path]:
    """The source's files, which are downloaded unless cached. A pinned file that is cached needs no network."""
    if source.startswith(KERNELS):
        if not (files := [file for name in CASE_FILES if (file := hub_package(source) / name).exists()]):
            raise OpgaugeError(f"{source}: the package has no {' or '.join(CASE_FILES)}")
        return files
    address = _ADDRESS.fullmatch(source)
    if address is None:
        raise OpgaugeError(f"{source}: expected hf://datasets/OWNER/NAME, or {KERNELS}OWNER/NAME for a package")
    repository = address["repository"]
    revision = address["revision"] or (CORPUS_REVISION if repository.lower() == CORPUS.lower() else "main")
    main = _download(source, repository, address["file"] or MAIN_FILE, revision)
    if main is None:
        raise OpgaugeError(f"{source}: it has no {address['file'] or MAIN_FILE}; name a case file after a slash")
    if address["file"]:
        return [main]
    # The pin is the main file's, and the mapping may have been added later.
    revisions = [revision] if address["revision"] or revision == "main" else [revision, "main"]
    cause = f"it has no {MAPPING_FILE}"
    for each in revisions:
        try:
            if mapping := _download(source, repository, MAPPING_FILE, each):
                return [main, mapping]
        except _Unreachable:
            cause = f"the Hub cannot be reached and {MAPPING_FILE} is not in the cache"
    log.warning("%s: %s, so its cases have no models", source, cause)
    return [main]


def hub_package(source: str) -> Path:
    """The folder with a package's manifest. Its metadata lists the files, and all of them come from one commit."""
    if (address := _PACKAGE.fullmatch(source)) is None:
        example = f"{KERNELS}webgpu-kernels/ai.onnx.Scan@v1"
        raise OpgaugeError(f"{source}: expected {KERNELS}OWNER/NAME[@REVISION], such as {example}")
    repository = address["repository"]
    metadata = _download(source, repository, f"{BUILD}/{METADATA}", address["revision"] or "main", "kernel")
    if metadata is None:
        raise OpgaugeError(f"{source}: not a WebGPU package, since it has no {BUILD}/{METADATA}")
    # The cache keeps a file under its commit's hash.
    commit = metadata.parents[2].name
    for name in read_metadata(metadata).digest.files:
        _download(source, repository, f"{BUILD}/{name}", commit, "kernel")
    return metadata.parent


def _download(source: str, repository: str, file: str, revision: str, kind: str = "dataset") -> Path | None:
    """The file's local path, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if re.fullmatch(r"[0-9a-f]{40}", revision):
        cached = try_to_load_from_cache(repository, file, revision=revision, repo_type=kind)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(repository, file, revision=unquote(revision), repo_type=kind))
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            status = error.__cause__.response.status_code
            remedy = _REMEDIES.get(status, "Try again later")
            raise OpgaugeError(f"{source}: the Hub answered {status} when asked for {file}. {remedy}") from None
        raise _Unreachable(
            f"{source}: the Hub cannot be reached, and {file} is not in the cache. "
            "Connect once, or download its files and give their folder"
        ) from None
    except errors.EntryNotFoundError:
        return None
    # A broken download raises the error of whichever HTTP or Xet client this release of the library uses.
    except Exception as error:
        raise OpgaugeError(f"{source}: cannot fetch {file}: {str(error).strip() or type(error).__name__}") from None
