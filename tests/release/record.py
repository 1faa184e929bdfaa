"""Writes this folder's record of a release: `python -m tests.release.record`.

Run it only in a checkout of the release's commit (d11c253 for 0.1.0), with this folder copied in.
What later code writes says nothing about the release.
"""

from tests.release import interface

if __name__ == "__main__":
    interface.PINNED.parent.mkdir()
    interface.PINNED.write_text(interface.to_text(interface.current()))
