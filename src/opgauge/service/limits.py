"""The limits that keep a service's memory and queue bounded, whatever its clients send."""

from dataclasses import dataclass

# The longest bundled case has 37,000 characters.
MAX_ARGUMENT_CHARACTERS = 65_536
MAX_SEARCH_CALLS = 10_000
MAX_WAIT_S = 60
# A candidate that hangs keeps its worker until the timeout, so even a CPU gets several by default.
LEAST_WORKERS = 4
# The answers that wait to be fetched may take this much memory. One to the usual edge cases and search takes 40 kB.
MAX_STORED_BYTES = 256 * 2**20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that the command's options can change."""

    # The submissions that may be waiting or running at once.
    queue: int = 256
    body_bytes: int
    # The number of cases in one submission, and the size of each.
    cases: int = 256
    case_bytes: int
    # How long an answer is kept, and how long a submission that nobody asks about may go on.
    keep_s: int = 600
