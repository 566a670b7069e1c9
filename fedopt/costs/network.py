"""The sites over which a plan is distributed, and the links between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

CALLER = "caller"
"""The process that runs the query, as a site. It has the inputs that only it can read."""
DEFAULT_BYTES_PER_SECOND = 250e6
"""The bandwidth between the workers of one cluster, and to a caller that is at none of the sites."""
BYTE_SECONDS = 2e-9
"""The CPU time of sending one byte, and again of receiving it."""
MESSAGE_SECONDS = 3e-4
"""The CPU time of sending one message, and again of receiving it."""

type NetworkLink = tuple[str, str]
"""A source site and a target site. The two directions do not contend."""


@dataclass(frozen=True)
class Network:
    """The sites of a cluster, the links between them, and where the inputs are."""

    sites: Sequence[str]
    bandwidths: Mapping[NetworkLink, float] = field(default_factory=dict)
    """In bytes per second."""
    round_trip_seconds: Mapping[NetworkLink, float] = field(default_factory=dict)
    client_site: str | None = None
    """The caller's site. Without one, results cost nothing wherever they are."""
    table_locations: Mapping[str, str] = field(default_factory=dict)
    """The site of each input, or of each of its partitions, by name in lower case."""

    def get_bandwidth(self, source: str, target: str) -> float:
        """Return the bytes per second from the site `source` to the site `target`.

        `CALLER` as `source` stands for `client_site`, if set. An unlisted link has
        `DEFAULT_BYTES_PER_SECOND`.
        """
        if source == CALLER and self.client_site:
            source = self.client_site
        return self.bandwidths.get((source, target), DEFAULT_BYTES_PER_SECOND)
