"""The disk's own rate, and models that are mostly experts."""

import synthetic

# Without huge pages for its buffers, fio falls far short of the disk.
FIO = (
    *("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"),
    *("fio", "--output-format=json", "--direct=1", "--ioengine=libaio", "--bs=8M"),
    *("--iodepth=8", "--thread", "--scramble_buffers=0"),
)


def k2_experts(folder, layers, experts):
    """Experts of Kimi K2's size, with as little else as the architecture allows."""
    sizes = {"hidden_size": 7168, "moe_intermediate_size": 2048, "first_k_dense_replace": 0}
    return synthetic.write_k2(folder, num_hidden_layers=layers, n_routed_experts=experts, **sizes)


def k3_experts(folder, experts):
    sizes = {"moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584}
    return synthetic.write_k3(folder, num_hidden_layers=3, num_experts=experts, **sizes)
