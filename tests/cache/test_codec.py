import torch

from kvcomm.cache import codec


def test_a_record_has_each_tokens_row_of_each_tensor_in_turn():
    keys, values = torch.randn(2, 5, 4).transpose(0, 1), torch.randn(5, 1, 6).half()
    codec.encode([keys, values], record := codec.allocate(keys.nbytes + values.nbytes))
    rows = (row for token in zip(keys, values, strict=True) for row in token)
    assert record.numpy().tobytes() == b"".join(row.numpy().tobytes() for row in rows)
    codec.decode(record, found := [torch.empty_like(keys), torch.empty_like(values)])
    assert all(map(torch.equal, found, (keys, values)))
