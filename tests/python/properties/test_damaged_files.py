"""Whatever is done to a file, its reader gives a result, or one line of error that names it."""

import io
import tarfile

import numpy as np
import pytest
import scipy.sparse
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from hotloop import grid
from hotloop._files import matrices, naming, pictures, tables

CASE = b"""function mpc = small
define_constants;
mpc.version = '2'; mpc.baseMVA = 100; % A comment.
mpc.bus = [1 3 0 0 0 0 1 1 0 230 1 1.1 0.9
           2 1 50 1e1 0 0 1 1 0 230 1 1.1 ...
           0.9];
mpc.gen = [1, 0, 0, 99, -99, 1, 100, 1, 200, 0];
mpc.branch = [1 2 0.01 0.1 0 0 0 0 0 0 1 -360 360];
mpc.names = {'a'; 'b'};
scale = sqrt(mpc.bus(1, BASE_KV)^2) / 230;
if scale > 0 && 1
  mpc.bus(2:end, [PD QD]) = -mpc.bus(2:end, [PD QD]) .* scale;
end
"""
MARKET = (
    b"%%MatrixMarket matrix coordinate real symmetric\n% Note\n2 2 3\n1 1 4\n2 1 -1e0\n2 2 .5\n"
)
DENSE = b"%%MatrixMarket matrix array complex general\n2 1\n1 0\n2.5 -1\n"
WORDS = [
    *b"( ) [ ] { } : ; , = ' \" % ^ / * - ~ . ... 0 1e999 -1 9999999999 0.5 nan Inf 1j".split(),
    *b"end if else [] (:) mpc.bus PD pattern integer hermitian skew-symmetric array".split(),
    *(b"", b" ", b"\n", b"\r", b"\0", b"\xff", b"%{\n", b"(" * 2000, b"-" * 2000),
]


def saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def archive(file):
    with tarfile.open(fileobj=file, mode="w") as tar:
        member = tarfile.TarInfo("small/small.mtx")
        member.size = len(MARKET)
        tar.addfile(member, io.BytesIO(MARKET))


def named(read):
    def with_name(path):
        with naming(path):
            return read(path)

    return with_name


READERS = {
    "case": (grid.load, CASE),
    "market": (named(matrices.read_matrix), MARKET),
    "dense": (named(matrices.read_table), DENSE),
    "rows": (named(matrices.read_table), b"# Loads\n1, 2.5, -3\n4, 5e-1, 6\n"),
    "lists": (
        named(lambda path: tables.read_lists(path.read_text("latin-1"))),
        b"1 2\n# No\n3,4\n",
    ),
    "npy": (named(matrices.read_table), saved(lambda file: np.save(file, np.eye(2)))),
    "npz": (
        named(matrices.read_matrix),
        saved(lambda file: scipy.sparse.save_npz(file, scipy.sparse.eye_array(2).tocsr(), False)),
    ),
    "tar": (named(matrices.read_matrix), saved(archive)[:2048]),
    "tiff": (
        lambda path: pictures.read_picture(path, []),
        saved(lambda file: tifffile.imwrite(file, np.ones((2, 2, 3), "u1"), photometric="ycbcr")),
    ),
}


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start, word = draw(st.integers(0, len(content))), draw(st.sampled_from(WORDS))
        length = draw(st.sampled_from([0, 1, len(word), 4, 20]))
        content = content[:start] + word + content[start + length :]
    return content


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", READERS)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path, kind, data):
    (read, whole), path = READERS[kind], tmp_path / "input"
    path.write_bytes(whole)
    read(path)
    path.write_bytes(data.draw(damaged(whole)))
    try:
        read(path)
        return
    except ValueError as error:
        message = str(error)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
