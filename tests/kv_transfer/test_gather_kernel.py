import pytest
import torch

from kv_transfer import copier

gather_kernel = pytest.importorskip("kv_transfer.gather_kernel")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # in Triton's interpreter
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("heads", "head_size"), [(1, 24), (3, 128)])
def test_the_kernel_and_its_reference_copy_just_the_named_blocks_and_heads(dtype, heads, head_size):
    source = torch.randn(2, 2, 7, 5, 16, head_size).to(dtype)
    target = torch.randn(2, 2, 5, 4, 16, head_size).to(dtype)
    pairs = torch.tensor([[6, 0], [1, 4], [6, 2]])
    theirs, ours = slice(2, 2 + heads), slice(1, 1 + heads)
    expected = target.view(torch.uint8).clone()
    expected[:, :, pairs[:, 1], ours] = source.view(torch.uint8)[:, :, pairs[:, 0], theirs]

    for gather, device in ((copier.gather, "cpu"), (gather_kernel.gather, DEVICE)):
        result = target.to(device, copy=True)
        gather(source.to(device)[:, :, :, theirs], result[:, :, :, ours], pairs.to(device))
        assert torch.equal(result.view(torch.uint8).cpu(), expected)


def test_slots_of_state_have_one_plane_and_lie_apart():
    memory = torch.randint(0, 256, (2, 5, 3 * 9088 + 128), dtype=torch.uint8, device=DEVICE)
    source, target = (each[:, :-128].view(1, 1, 5, 3, 1, 9088) for each in memory)
    expected = memory.clone()
    expected[1, [0, 3], : 2 * 9088] = memory[0, [4, 1], 9088:-128]
    pairs = torch.tensor([[4, 0], [1, 3]], device=DEVICE)
    gather_kernel.gather(source[:, :, :, 1:], target[:, :, :, :2], pairs)
    assert torch.equal(memory, expected)


def test_offsets_past_31_bits():
    # Only the touched pages of these pools take memory on the CPU.
    shape = (1, 2, (1 << 20) + 8, 1, 16, 128)
    source, target = (torch.empty(shape, dtype=torch.uint8, device=DEVICE) for _ in range(2))
    source[:, :, -1] = torch.randint(1, 256, (1, 2, 1, 16, 128))
    target[:, :, -2] = 0
    pairs = torch.tensor([[shape[2] - 1, shape[2] - 2]], device=DEVICE)
    gather_kernel.gather(source, target, pairs)
    assert torch.equal(target[:, :, -2], source[:, :, -1])
