"""A model's tokenizer files, from a folder or the hub."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from engine_adapters.chat.architecture import ENCODER_FILE, has_official_efforts, native_format
from engine_adapters.chat.errors import RenderError

_PATTERNS = (
    "config.json",
    "generation_config.json",
    "*token*.json",
    "*.model",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    ENCODER_FILE,
)
_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*")
_EXPORT_FORMAT = 1
_EXPORTS_KEPT = 16
_EXPORT_TIMEOUT_SECONDS = 300


class Export(msgspec.Struct, frozen=True):
    """A tokenizer, its templates and its special tokens, as transformers loaded them."""

    definition: str
    """The tokenizer as AutoTokenizer builds it, which is not always what tokenizer.json says."""
    templates: dict[str, str]
    special_tokens: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """All that is read from a model's folder to render its prompts."""

    export: Export
    config: dict[str, Any]
    generation_config: dict[str, Any]
    processor_template: str | None
    official_efforts: bool


def load_files(name_or_folder: str, trust_remote_code: bool) -> ModelFiles:
    folder = _folder(name_or_folder, trust_remote_code)
    if not any(next(folder.glob(pattern), None) for pattern in _VOCABULARIES):
        raise RenderError(f"{name_or_folder}: no tokenizer files; expected tokenizer.json")
    try:
        config = _read_object(folder / "config.json")
        loader = "PreTrainedTokenizerFast" if native_format(config, has_template=True) else "AutoTokenizer"
        return ModelFiles(
            _export(folder, loader, trust_remote_code),
            config,
            _read_object(folder / "generation_config.json"),
            _read_object(folder / "chat_template.json").get("chat_template"),
            has_official_efforts(folder),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RenderError(f"{name_or_folder}: {error}") from None


def _folder(name_or_folder: str, trust_remote_code: bool) -> Path:
    path = Path(os.path.expanduser(name_or_folder))  # noqa: PTH111  Path.expanduser raises for an unknown user.
    if os.path.isdir(path):  # noqa: PTH112  Path.is_dir raises where a parent cannot be read.
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name_or_folder) or path.exists():
        raise RenderError(f"{name_or_folder}: not a folder on this machine; give a folder or a hub name")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        patterns = [*_PATTERNS, "*.py"] if trust_remote_code else list(_PATTERNS)
        return Path(snapshot_download(name_or_folder, allow_patterns=patterns))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise RenderError(f"{name_or_folder}: not a folder, and the hub did not supply it: {cause}") from None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise RenderError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RenderError(f"{path}: expected a JSON object")
    return value


def _export(folder: Path, loader: str, trust_remote_code: bool) -> Export:
    """Exports are kept on disk by the content of their sources, so that only the first start waits for transformers."""
    if trust_remote_code:
        return msgspec.json.decode(_run_export(folder, loader, trust_remote_code), type=Export)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    saved = cache / "kv-coordinator" / "tokenizers" / f"v{_EXPORT_FORMAT}-{_digest(folder)}.json"
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(saved.read_bytes(), type=Export)
    exported = _run_export(folder, loader, trust_remote_code)
    with contextlib.suppress(OSError):
        _save(saved, exported)
    return msgspec.json.decode(exported, type=Export)


def _digest(folder: Path) -> str:
    digest = xxhash.xxh3_128(f"{version('transformers')} {version('tokenizers')}".encode())
    for path in sorted({path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()}):
        digest.update(os.fsencode(path.relative_to(folder)) + xxhash.xxh3_128_digest(path.read_bytes()))
    return digest.hexdigest()


def _run_export(folder: Path, loader: str, trust_remote_code: bool) -> bytes:
    script = Path(__file__).with_name("export.py")
    done = subprocess.run(
        [sys.executable, "-P", script, folder, loader, str(trust_remote_code).lower()],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_EXPORT_TIMEOUT_SECONDS,
    )
    if done.returncode != 0:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"]
        raise RenderError(f"{folder}: the tokenizer does not load: {lines[-1]}")
    return done.stdout.splitlines()[-1]


def _save(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(content)
    Path(partial.name).replace(path)
    for old in sorted(path.parent.iterdir(), key=lambda file: file.stat().st_mtime)[:-_EXPORTS_KEPT]:
        old.unlink()
