"""The flags that say what a client's request may make a server read."""

from pathlib import Path
from typing import Annotated

import typer

from inlaid.config import Access

Domains = Annotated[
    list[str] | None,
    typer.Option(help="Fetch media only from these hosts, even private ones. Repeat it, or use commas."),
]
Folders = Annotated[
    list[Path] | None, typer.Option(exists=True, file_okay=False, help="A folder whose files requests may name.")
]


def access_of(domains: Domains, folders: Folders, *, torch_tensors: bool = False) -> Access:
    return Access(
        hosts={name.lower() for names in domains or () for name in names.replace(",", " ").split()},
        folders=[str(folder.resolve()) for folder in folders or ()],
        torch_tensors=torch_tensors,
    )
