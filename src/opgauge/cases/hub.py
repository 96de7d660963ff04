"""This module fetches from the Hugging Face Hub.

A data set is named as `hf://datasets/OWNER/NAME[@REVISION][/FILE]`, and a package as `hf://kernels/OWNER/NAME[@REVISION]`.
"""

import logging
import re
from pathlib import Path

from opgauge.cases.packages import BUILD, CASE_FILES, METADATA, read_metadata
from opgauge.records.errors import OpgaugeError

log = logging.getLogger(__name__)

PREFIX = "hf://"
KERNELS = f"{PREFIX}kernels/"
CORPUS = "GPUMODE/backendbench_tests"
# The revision that BackendBench itself uses.
CORPUS_REVISION = "ca7b1361b162d1499cb22ea4ad589dae506ead5d"
MAIN_FILE, MAPPING_FILE = "backend_bench_problems.parquet", "operator_input_models_mapping.parquet"

_ADDRESS = re.compile(r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?(/(?P<file>.*))?")
_PACKAGE = re.compile(r"hf://kernels/(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[^/]+))?/?")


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
    mapping = _download(source, repository, MAPPING_FILE, revision)
    if mapping is None and not address["revision"] and revision != "main":
        # The pin is the main file's, and the mapping may have been added later.
        mapping = _download(source, repository, MAPPING_FILE, "main")
    if mapping is None:
        log.warning("%s: it has no %s, so its cases have no models", source, MAPPING_FILE)
    return [main, *filter(None, [mapping])]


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
        return Path(hf_hub_download(repository, file, revision=revision, repo_type=kind))
    except errors.LocalEntryNotFoundError:
        raise OpgaugeError(
            f"{source}: the Hub cannot be reached, and {file} is not in the cache. "
            "Connect once, or download its files and give their folder"
        ) from None
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, OSError, ValueError) as error:
        raise OpgaugeError(f"{source}: cannot fetch {file}: {str(error).strip()}") from None
