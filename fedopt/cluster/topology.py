"""The sites file: which site holds which table, and the bandwidth of the links between sites."""

import itertools
import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedopt.catalog.identifiers import Identifier, to_identifier
from fedopt.common.duckdb_connection import parse_bytes
from fedopt.costs.network import CALLER, Network, NetworkLink
from fedopt.errors import OptionError, suggest_name
from fedopt.optimizer.statistics.declared import parse_positive
from fedopt.plan.table_options import TableOptions

MAX_SITES = 100
BYTES_PER_MEGABIT = 125_000

type SitesArgument = Mapping[str, object] | str | os.PathLike[str]
"""The path of a sites file, or a dict with the same content."""


@dataclass(frozen=True)
class TablePartition:
    """The rows of a table that one site holds. It has either table `options`, or only a size."""

    site: str
    options: Mapping[str, str] = field(default_factory=dict)
    row_count: float | None = None
    byte_count: float | None = None

    @property
    def has_data(self) -> bool:
        """Whether the partition can be read, as opposed to being declared by its size alone."""
        return not self.row_count and not self.byte_count


class _DeclaredLink(NamedTuple):
    sites: NetworkLink
    bandwidths: Sequence[float]
    """In bytes per second, from the first site to the second and back."""
    round_trip_seconds: float


@dataclass(frozen=True)
class Topology:
    """The validated content of a sites file."""

    network: Network
    tables: Mapping[str, Sequence[TablePartition]]
    """By the first spelling of each name."""
    declared_links: Sequence[NetworkLink]
    """In the order of the file."""
    base_directory: Path
    """The directory that relative paths start from, unless the workers of a cluster read them."""


def read_topology(sites: SitesArgument, *, requires_bandwidths: bool = True) -> Topology:
    """Read the sites file or dict `sites`. Raises `OptionError` if it is unreadable or invalid.

    Without `requires_bandwidths`, as when the links are about to be measured, `mbps` is optional and no
    indirect links are added.
    """
    if isinstance(sites, Mapping):
        document = sites
        label = "sites"
        base_directory = Path.cwd()
    elif isinstance(sites, str | os.PathLike):
        document = _load_toml(Path(sites))
        label = os.fspath(sites)
        base_directory = Path(sites).resolve().parent
    else:
        raise OptionError("sites takes the path of a TOML file, or a dict with the same content.")
    try:
        return _parse_topology(document, base_directory, requires_bandwidths)
    except OptionError as error:
        raise OptionError(f"{label}: {error}") from None


def _load_toml(path: Path) -> dict[str, Any]:
    """Parse the sites file at `path`. Raises `OptionError` if it is unreadable or not TOML."""
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise OptionError(f"Cannot read the sites file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise OptionError(f"The sites file {path} is not TOML: {error}.") from error


def _parse_topology(document: Mapping[str, Any], base_directory: Path, requires_bandwidths: bool) -> Topology:
    """Return the topology in the TOML `document` of a sites file, or raise `OptionError`.

    With `requires_bandwidths`, every link needs `mbps`, and sites without a direct link get an indirect one.
    """
    _require_table("The file", document, ("sites", "links", "home"))
    site_sections = _require_table("sites", document.get("sites", {}))
    if not 0 < len(site_sections) <= MAX_SITES:
        raise OptionError(f"It needs from 1 to {MAX_SITES} sections such as [sites.paris].")
    for reserved_name in (CALLER, ""):
        if reserved_name in site_sections:
            raise OptionError(f"A site cannot be named {reserved_name!r}.")
    sites = list(site_sections)
    tables = _parse_tables(site_sections)

    link_sections = document.get("links", [])
    if not isinstance(link_sections, list):
        raise OptionError("Each link is a section [[links]], in double brackets.")
    declared_links = []
    bandwidths: dict[NetworkLink, float] = {}
    round_trip_seconds: dict[NetworkLink, float] = {}
    for number, section in enumerate(link_sections, 1):
        link = _parse_link(number, section, sites, requires_bandwidths)
        first, second = link.sites
        if link.sites in bandwidths:
            raise OptionError(f"Link {number} repeats the link between {first} and {second}.")
        declared_links.append(link.sites)
        bandwidths[first, second], bandwidths[second, first] = link.bandwidths
        round_trip_seconds[first, second] = round_trip_seconds[second, first] = link.round_trip_seconds
    if requires_bandwidths:
        bandwidths = _add_indirect_links(bandwidths, sites)

    home = document.get("home")
    client_site = None if home is None else _require_site("home", home, sites)
    return Topology(
        Network(sites, bandwidths, round_trip_seconds, client_site), tables, declared_links, base_directory
    )


def _parse_tables(site_sections: Mapping[str, object]) -> dict[str, list[TablePartition]]:
    """Return the partitions in `site_sections`, grouped under the first spelling of each table name.

    Raises `OptionError` if a site lists a table twice.
    """
    tables: dict[str, list[TablePartition]] = {}
    first_spellings: dict[Identifier, str] = {}
    for site, section in site_sections.items():
        entries = _require_table(f"Site {site}", section, ("tables",)).get("tables", {})
        for name, entry in _require_table(f"tables of {site}", entries).items():
            partitions = tables.setdefault(first_spellings.setdefault(to_identifier(name), name), [])
            if partitions and partitions[-1].site == site:
                raise OptionError(f"{site} lists {name} twice.")
            partitions.append(_parse_partition(site, f"{name} at {site}", entry))
    return tables


def _parse_partition(site: str, label: str, entry: object) -> TablePartition:
    """Parse a table `entry` of `site`: a path, table options, or a size in `rows` and `bytes`.

    Raises `OptionError`, naming `label`, if `entry` is invalid or has both options and a size.
    """
    if isinstance(entry, str | os.PathLike):
        return TablePartition(site, {"path": os.fspath(entry)})
    options = dict(_require_table(label, entry))
    row_count = options.pop("rows", None)
    byte_count = options.pop("bytes", None)
    if options and (row_count or byte_count):
        raise OptionError(
            f"{label} has both a size and options. Remove rows and bytes: the data gives the size."
        )
    if isinstance(byte_count, str):
        byte_count = parse_bytes(byte_count) or byte_count
    return TablePartition(
        site,
        TableOptions(
            {key.lower(): _format_option(f"{key} of {label}", value) for key, value in options.items()}
        ),
        None if row_count is None else parse_positive(f"rows of {label}", row_count),
        None if byte_count is None else parse_positive(f"bytes of {label}", byte_count),
    )


def _format_option(label: str, value: object) -> str:
    """Return a TOML value as the text that `CREATE TABLE` would have for it."""
    if isinstance(value, Mapping | list):
        raise OptionError(f"{label} must be a plain value. Put a name that has dots in quotes.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse_link(
    number: int, section: object, sites: Sequence[str], requires_bandwidths: bool
) -> _DeclaredLink:
    """Parse the `[[links]]` `section` with the 1-based `number`, or raise `OptionError`.

    `mbps` is one value or one for each direction, and is converted to bytes per second. It defaults to 1
    unless `requires_bandwidths`. `ms` is the round-trip time.
    """
    label = f"Link {number}"
    link = _require_table(label, section, ("between", "mbps", "ms"))
    ends = link.get("between")
    if not isinstance(ends, list | tuple) or len(ends) != 2 or ends[0] == ends[1]:
        raise OptionError(f'{label} needs two sites, as in between = ["paris", "tokyo"].')
    mbps = link.get("mbps", None if requires_bandwidths else 1)
    mbps_by_direction = mbps if isinstance(mbps, list | tuple) and len(mbps) == 2 else [mbps, mbps]
    return _DeclaredLink(
        (_require_site(label, ends[0], sites), _require_site(label, ends[1], sites)),
        [parse_positive(f"mbps of link {number}", value) * BYTES_PER_MEGABIT for value in mbps_by_direction],
        parse_positive(f"ms of link {number}", link["ms"]) / 1e3 if link.get("ms") else 0,
    )


def _add_indirect_links(
    direct_bandwidths: Mapping[NetworkLink, float], sites: Sequence[str]
) -> dict[NetworkLink, float]:
    """Return `direct_bandwidths` plus the widest-path bandwidth of each unlinked pair of `sites`.

    Raises `OptionError` if no path connects a pair.
    """
    widest = np.zeros((len(sites), len(sites)))
    for (origin, target), bandwidth in direct_bandwidths.items():
        widest[sites.index(origin), sites.index(target)] = bandwidth
    for relay in range(len(sites)):  # Floyd-Warshall, with the minimum along a path in place of the sum.
        widest = np.maximum(widest, np.minimum.outer(widest[:, relay], widest[relay]))
    bandwidths = dict(direct_bandwidths)
    for (row, origin), (column, target) in itertools.permutations(enumerate(sites), 2):
        if not widest[row, column]:
            raise OptionError(
                f"No link or chain of links joins {origin} and {target}. Add one with [[links]]."
            )
        bandwidths.setdefault((origin, target), float(widest[row, column]))
    return bandwidths


def _require_site(label: str, name: object, sites: Sequence[str]) -> str:
    """Return `name` if it is one of `sites`, or raise an `OptionError` that names `label`."""
    if not isinstance(name, str) or name not in sites:
        raise OptionError(f"{label} names the unknown site {name}.{suggest_name(str(name), sites)}")
    return name


def _require_table(
    label: str, value: object, allowed_keys: Collection[str] | None = None
) -> Mapping[str, Any]:
    """Return `value` if it is a TOML table without other keys than `allowed_keys`, or raise `OptionError`."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        # The message leaves out the value, which may hold a password.
        raise OptionError(f"{label} must be a table of names and values, in single brackets or in braces.")
    for key in value:
        if allowed_keys is not None and key not in allowed_keys:
            raise OptionError(f"{label} has an unknown key {key}.{suggest_name(key, allowed_keys)}")
    return value
