"""The batch axis, which any array of a call on maps may have before its own."""

from hotloop._arrays import Array, Call, Described, Shape


def batch_of(*arrays: tuple[Described | None, int]) -> Shape:
    """The outputs' batch axis, if they have one. Each array comes with the rank of its items.

    Batches that disagree, and wrong ranks, are left for the library to refuse.
    """
    sizes = [array.shape[0] for array, rank in arrays if array and len(array.shape) > rank]
    return (next((size for size in sizes if size != 1), 1),) if sizes else ()


def mask_of(call: Call, name: str, mask: Array | None) -> tuple[Described | None, int]:
    """A mask, as `batch_of` takes it."""
    if mask is None:
        return None, 2
    if isinstance(mask, list | tuple):
        return Call(call.operation, name, mask).first, 2
    return call.read(name, mask), 2
