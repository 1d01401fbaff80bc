"""Writes a model repository: one Python model that holds the engine, and an ensemble of it under each public name."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from inlaid.config import Access, EngineConfig
from inlaid.triton_server.tensors import INPUTS, OUTPUTS

ENGINE_MODEL = "inlaid"
PUBLIC_MODELS = ("ensemble", "tensorrt_llm_bls")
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
    files = {
        f"{ENGINE_MODEL}/config.pbtxt": _engine_config(decoupled),
        f"{ENGINE_MODEL}/{SETTINGS_FILE}": json.dumps(settings, indent=2) + "\n",
        f"{ENGINE_MODEL}/1/model.py": MODEL_FILE,
    }
    for name in PUBLIC_MODELS:  # git would drop an empty folder, and Triton needs one for the version
        files |= {f"{name}/config.pbtxt": _ensemble_config(name), f"{name}/1/.keep": ""}
    try:
        for name in (ENGINE_MODEL, *PUBLIC_MODELS):
            if (config := folder / name / "config.pbtxt").exists() and MARK.encode() not in config.read_bytes():
                raise ValueError(f"{config} is another model's. Move it away, or choose another folder.")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    except OSError as error:
        raise ValueError(f"Can't write the repository: {error}") from error


def read_settings(model_folder: Path) -> tuple[str, Access, dict[str, Any]]:
    settings = json.loads((model_folder / SETTINGS_FILE).read_bytes())
    if settings.get("format") != SETTINGS_FORMAT:
        raise ValueError(f"{SETTINGS_FILE} has the format {settings.get('format')}, which needs a later Inlaid.")
    hosts = {name.lower() for name in settings["allowed_media_domains"]}
    return settings["model"], Access(hosts=hosts, folders=settings["allowed_local_media_paths"]), settings["options"]


def _interface(name: str) -> list[str]:
    inputs = [
        f'input {{ name: "{tensor}" data_type: TYPE_{kind} dims: {list(shape)} optional: true }}'
        for tensor, (kind, shape) in INPUTS.items()
    ]
    outputs = [f'output {{ name: "{tensor}" data_type: TYPE_STRING dims: [-1] }}' for tensor in OUTPUTS]
    return [f'{MARK}name: "{name}"', "max_batch_size: 0  # the engine makes the batches", *inputs, *outputs]


def _engine_config(decoupled: bool) -> str:
    own = [
        'backend: "python"',
        "instance_group { count: 1 kind: KIND_MODEL }  # the engine chooses its device",
        f"model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}",
    ]
    return "\n".join([*_interface(ENGINE_MODEL), *own, ""])


def _ensemble_config(name: str) -> str:
    maps = [
        f'    {side}_map {{ key: "{tensor}" value: "{tensor}" }}'
        for side, tensors in (("input", INPUTS), ("output", OUTPUTS))
        for tensor in tensors
    ]
    step = ["  step {", f'    model_name: "{ENGINE_MODEL}"', "    model_version: -1", *maps, "  }"]
    return "\n".join([*_interface(name), 'platform: "ensemble"', "ensemble_scheduling {", *step, "}", ""])
