import gzip

import pytest
import torch

from tversky_kernels import binary

HEADER, RECORDS = "#FPS1\n#num_bits=12\n#type=made up/1 a=2\n", "010a\tcafé au lait\nff00\t007\n"
ONES = [[0, 9, 11], list(range(8))]


def ones(bits):
    return [row.nonzero().flatten().tolist() for row in bits.unpack()]


def read(tmp_path, content, name="library.fps"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return binary.read_fps(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + RECORDS,
        "\ufeff" + HEADER + RECORDS,
        (HEADER + RECORDS).replace("\n", "\r\n"),
        (HEADER + RECORDS).replace("\n", "\n\n \n"),
        (HEADER + RECORDS).replace("\n", "\t\t\n"),
        HEADER + RECORDS.replace("0a", "0A").replace("ff", "FF"),
        HEADER + RECORDS.replace("\n", "\tCCO\t46.07\n"),
        HEADER + RECORDS.rstrip(),
        "#num_bits=12\n" + RECORDS,
    ],
)
def test_every_spelling_reads_alike(tmp_path, text):
    for bits in read(tmp_path, text), read(tmp_path, gzip.compress(text.encode()), "library.fps.gz"):
        assert (bits.n_bits, ones(bits), bits.ids.tolist()) == (12, ONES, ["café au lait", "007"])


def test_the_length_comes_from_the_header_or_the_first_record(tmp_path):
    assert (read(tmp_path, RECORDS).shape, ones(read(tmp_path, RECORDS))) == ((2, 16), ONES)
    assert read(tmp_path, HEADER).shape == (0, 12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + RECORDS + "\n01\tshort\n010000\tlong\n", "line 7: it has 2 hex digits, but 12 positions take 4"),
        (HEADER + RECORDS * 9 + "0g00\tx\n", "line 22: 'g' is no hex digit"),
        (HEADER + "0100 x\n", "line 4: .*no tab"),
        (HEADER + "0100\n", "line 4: .*no tab"),
        (HEADER + RECORDS + "0010\tx\n", "line 6: it has a one at or past position 12"),
        (HEADER + RECORDS + HEADER, "line 6: a # line must come before"),
        ((HEADER + RECORDS).encode("latin-1"), "line 4: it is not UTF-8"),
        (gzip.compress(RECORDS.encode(), mtime=0), "line 1: .*must end in .gz"),
        ("#FPS1\n#num_bits=many\n", "line 2: num_bits must be"),
        ("#FPC1\n1:2,5:1\tx\n", "line 1: the format is 'FPC1'"),
        ("", "no record"),
    ],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr("tversky_kernels.binary.fps.CHUNK_CHARACTERS", 1024)
    with pytest.raises(ValueError, match=f"library.fps: .*{message}"):
        read(tmp_path, content)


def test_a_gzip_file_that_is_cut_short(tmp_path):
    with pytest.raises(ValueError, match=r"library\.fps\.gz: Compressed file ended"):
        read(tmp_path, gzip.compress(RECORDS.encode())[:-9], "library.fps.gz")


@pytest.mark.parametrize("name", ["library.fps", "library.fps.gz"])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_what_is_written_reads_back(tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr("tversky_kernels.binary.fps.CHUNK_CHARACTERS", 1024)
    bits = binary.pack(torch.rand(90, 167) < 0.2, ids=["", " a ", "#1", "é\u2028", *map(str, range(86))])
    binary.write_fps(getattr(bits, layout)(), tmp_path / name)
    back = binary.read_fps(tmp_path / name)
    assert torch.equal(back.unpack(), bits.unpack()) and back.ids.tolist() == bits.ids.tolist()


def test_an_id_that_fps_cannot_hold_leaves_the_old_file(tmp_path):
    read(tmp_path, RECORDS)
    with pytest.raises(ValueError, match="row 1 has 'b\\\\tc'"):
        binary.write_fps(binary.pack([[1], [0]], ids=["a", "b\tc"]), tmp_path / "library.fps")
    assert ones(binary.read_fps(tmp_path / "library.fps")) == ONES
