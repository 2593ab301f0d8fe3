import numpy as np
import pytest

from ce_core.errors import InputError
from ce_pruning.blobs import CHUNK_BYTES, MAX_BLOB_BYTES, BlobStore

DATA = np.random.default_rng(0).bytes(3 * CHUNK_BYTES + 5)


@pytest.fixture
def stores(tmp_path):
    source = BlobStore(tmp_path / "source")
    return source, BlobStore(tmp_path / "target"), source.write_blob(DATA)


def test_interrupted_download_leaves_no_file_and_resumes_at_its_offset(stores, tmp_path):
    (source, target, name), offsets = stores, []

    def read_chunk(blob_name, offset):
        offsets.append(offset // CHUNK_BYTES)
        if len(offsets) == 3:
            raise InputError("no answer")
        return source.read_chunk(blob_name, offset)

    with pytest.raises(InputError):
        target.download_blob(name, read_chunk)
    assert not target.get_path(name).exists()
    (restarted := BlobStore(tmp_path / "target")).delete_all_except([name])
    assert restarted.download_blob(name, read_chunk).read_bytes() == DATA
    assert restarted.download_blob(name, read_chunk) and offsets == [0, 1, 2, 2, 3]


def test_corrupt_blob_is_deleted_and_can_be_downloaded_again(stores):
    source, target, name = stores
    with pytest.raises(InputError, match="is corrupt"):
        target.download_blob(
            name, lambda *arguments: (source.read_chunk(*arguments)[0][::-1], len(DATA))
        )
    assert target.download_blob(name, source.read_chunk).read_bytes() == DATA


def test_oversized_blobs_and_invalid_names_are_rejected(stores):
    source, target, name = stores
    with pytest.raises(InputError, match="at most"):
        target.download_blob(name, lambda *_: (b"x", MAX_BLOB_BYTES + 1))
    with pytest.raises(InputError, match="not a valid blob name"):
        source.read_chunk("../target", 0)
