"""Permission errors on a local disk, which `chmod` cannot cause when the tests run as root."""

import errno
import os


def deny_listing(monkeypatch, directory_name):
    """Make `os.scandir` raise `PermissionError` for every directory named `directory_name`."""
    scandir = os.scandir

    def scan_unless_denied(path):
        if not isinstance(path, int) and os.path.basename(os.path.normpath(path)) == directory_name:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_denied)
