"""The method for a pair of volumes."""

from drmime.registration.volumes.pairwise import align_volumes

__all__ = ["align_volumes"]
