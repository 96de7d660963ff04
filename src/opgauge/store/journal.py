"""This module tells whether SQLite may keep a write-ahead log in a folder.

The log lets readers and the writer work at once, but they share its index through memory. Processes on different
hosts cannot, so a network file system gets SQLite's rollback journal, which needs only file locks.
"""

from pathlib import Path

import psutil

# By the start of the type's name. What is behind FUSE is unknown, and the rollback journal is safe anywhere.
_NETWORK_TYPES = (
    *("nfs", "cifs", "smb", "afs", "afpfs", "webdav", "9p", "virtiofs", "vboxsf", "fuse", "macfuse", "ceph"),
    *("glusterfs", "lustre", "gpfs", "beegfs", "wekafs", "panfs", "pvfs", "dvs", "gfs2", "ocfs2"),
)


def is_on_network(folder: Path) -> bool:
    path = folder.resolve()
    # Of two mounts on one point, the later hides the earlier.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[each] for each in (path, *path.parents) if each in types), "").startswith(_NETWORK_TYPES)
