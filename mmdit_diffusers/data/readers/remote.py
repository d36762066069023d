"""Shards that are read where they lie: at URLs, or in a data set on the Hub."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from ...config.data import DataConfig
from ...errors import UserError, require
from ..listing import Listing
from ..records import Reader
from ..splits import file_splits, pick_split, split_named
from .arrow import read_parquet
from .named import unreachable
from .webdataset import read_tars

RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")
MOST_SHARDS = 1_000_000
STALL_SECONDS = 60
OPENING_ATTEMPTS = 3


@dataclass
class RemoteListing(Listing):
    urls: dict[str, str] = field(default_factory=dict)  # by name. They may hold a signature, so they are never shown

    def open_url(self, name: str, **options: int) -> IO[bytes]:
        url = self.urls[name]
        settings = {}
        if urlsplit(url).scheme in ("http", "https"):  # by default, a download may take five minutes in all
            timeout = require("aiohttp", "data").ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
            settings["client_kwargs"] = {"timeout": timeout}
        system, path = require("fsspec", "data").url_to_fs(url, **settings)
        return system.open(path, "rb", **options)

    def open(self, name: str) -> IO[bytes]:
        return self.open_url(name)

    def open_stream(self, name: str) -> IO[bytes]:
        return self.open_url(name, block_size=0)

    def size(self, name: str) -> int:
        with self.open(name) as file:
            return getattr(file, "size", None) or 0

    def describe(self, name: str) -> str:
        return name


def expanded(pattern: str) -> list[str]:
    """shard-{08..10}.tar is three shards."""
    found = RANGE.search(pattern)
    if not found:
        return [pattern]
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < len(numbers) <= MOST_SHARDS:
        raise UserError(f"The range {found[0]} in --dataset_name must name from 1 to {MOST_SHARDS:,} shards.")
    return [f"{pattern[: found.start()]}{number:0{len(found[1])}}{pattern[found.end() :]}" for number in numbers]


def short_names(urls: list[str]) -> dict[str, str]:
    """Each URL by the end of its path, from the last folder that all of them share."""
    paths = [urlsplit(url).path.split("/") for url in urls]
    columns = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, columns)))
    return {"/".join(path[shared:]): url for path, url in zip(paths, urls, strict=True)}


def hub_urls(name: str, held_out: bool) -> list[str]:
    """`datasets` knows a repo's splits from its card or its file names, and pins the revision."""
    datasets = require("datasets", "data")
    try:
        files = datasets.load_dataset_builder(name).config.data_files
    except (OSError, RuntimeError, ValueError) as error:
        raise unreachable(name, error) from error
    splits = {str(split): urls for split, urls in files.items()}
    chosen = pick_split({split: split_named(split) for split in splits}, held_out)
    if not chosen:
        return []
    return list(splits[min(chosen, key=lambda split: split not in ("train", "test", "validation"))])


def read_remote(name: str, flags: DataConfig, held_out: bool) -> Reader | None:
    if "://" in name:
        urls = short_names(expanded(name))
        urls = {shard: urls[shard] for shard in pick_split(file_splits(list(urls)), held_out)}
    else:
        urls = short_names(hub_urls(name, held_out))
    if not urls:
        return None
    shards = list(urls)
    read: Callable[[Listing, Sequence[str], DataConfig], Reader]
    if all(shard.endswith(".parquet") for shard in shards):
        read = read_parquet
    elif all(shard.endswith((".tar", ".tar.gz", ".tgz")) for shard in shards):
        read = read_tars
    else:
        raise UserError(f"Only parquet or WebDataset shards can be streamed, not {shards[0]}; leave --streaming out.")
    listing = RemoteListing(Path(), shards, "", urls=urls)
    for _ in range(OPENING_ATTEMPTS):
        try:
            return read(listing, shards, flags)
        except Exception as error:  # each client has its own kinds
            if isinstance(error, UserError) and error.__cause__ is None:
                raise
            failure = error
    raise UserError(f"Could not open {shards[0]} of --dataset_name: {failure}") from failure
