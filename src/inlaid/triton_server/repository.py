"""Writes a model repository: the same Python model under each name."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from inlaid.config import Access, EngineConfig
from inlaid.triton_server.tensors import INPUTS, OUTPUTS

TENSORRT_NAMES, STREAMING_NAME = ("ensemble", "tensorrt_llm_bls"), "streaming"
SETTINGS_FILE, SETTINGS_FORMAT = "inlaid.json", 1
MARK = "# Written by `inlaid triton`.\n"
# Repositories that users keep import this name, so it can't move.
MODEL_FILE = f"{MARK}from inlaid.triton_server.backend import TritonPythonModel  # noqa: F401\n"


def write_repository(folder: Path, model: str, access: Access, options: Mapping[str, Any], *, decoupled: bool) -> None:
    defaults = asdict(EngineConfig())
    settings = {
        "format": SETTINGS_FORMAT,
        "model": model,
        "options": {name: value for name, value in options.items() if value != defaults[name]},
        "allowed_media_domains": sorted(access.hosts or ()),
        "allowed_local_media_paths": list(access.folders or ()),
    }
    names, files = (*TENSORRT_NAMES, STREAMING_NAME), {}
    for name in names:
        files[f"{name}/config.pbtxt"] = _config(name, decoupled or name == STREAMING_NAME)
        files[f"{name}/{SETTINGS_FILE}"] = json.dumps(settings, indent=2) + "\n"
        files[f"{name}/1/model.py"] = MODEL_FILE
    try:
        for name in names:
            if (config := folder / name / "config.pbtxt").exists() and MARK.encode() not in config.read_bytes():
                raise ValueError(f"{config} is another model's. Move it away, or choose another folder.")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    except OSError as error:
        raise ValueError(f"Can't write the repository: {error}") from error


def parse_settings(text: str) -> tuple[str, Access, dict[str, Any]]:
    settings = json.loads(text)
    if settings.get("format") != SETTINGS_FORMAT:
        raise ValueError(f"{SETTINGS_FILE} has the format {settings.get('format')}, which needs a later Inlaid.")
    hosts = {name.lower() for name in settings["allowed_media_domains"]}
    return settings["model"], Access(hosts=hosts, folders=settings["allowed_local_media_paths"]), settings["options"]


def _config(name: str, decoupled: bool) -> str:
    inputs = [
        f'input {{ name: "{tensor}" data_type: TYPE_{kind} dims: {list(shape)} optional: true }}'
        for tensor, (kind, shape) in INPUTS.items()
    ]
    outputs = [f'output {{ name: "{tensor}" data_type: TYPE_STRING dims: [-1] }}' for tensor in OUTPUTS]
    return "\n".join([
        f'{MARK}name: "{name}"',
        'backend: "python"',
        "max_batch_size: 0  # the engine makes the batches",
        "instance_group { count: 1 kind: KIND_CPU }  # the engine chooses its own device",
        f"model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}",
        *inputs,
        *outputs,
        "",
    ])  # fmt: skip
