"""The helper that compiles kernels for an H100 without one."""

from ahead_of_time import compiled_for_h100, meta

from opgauge.library.threshold_backward.threshold_backward_implementation_triton import threshold_backward_kernel_impl


def test_the_width_of_loads_follows_the_layout():
    with compiled_for_h100() as launches:
        threshold_backward_kernel_impl(meta(64, 4096), meta(64, 4096), 0.0)
        threshold_backward_kernel_impl(meta(64, 8192)[:, ::2], meta(64, 4096), 0.0)
    dense, strided = launches
    assert dense.loads == {16: 4} and dense.stores == {16: 2} and dense.grid[0] == 128
    assert 2 in strided.loads
    assert 0 < dense.registers <= 32 and dense.spilled_bytes == 0 and dense.resident_blocks == 16
