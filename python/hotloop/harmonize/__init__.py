"""Makes an object that was pasted into a painting look painted. It needs the `harmonize` extra.

The method is that of Luan, Paris, Shechtman and Bala, "Deep Painterly Harmonization" (2018).
"""

from hotloop.harmonize._front import Result, harmonize

__all__ = ["Result", "harmonize"]
