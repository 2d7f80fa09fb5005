/* Lengths and offsets that overflow 31 and 32 bits. */
#include "suite.h"

/* Blocks that --small-memory folds into one must hold the same bytes. */
static void each_block(const struct buffer *buffer, uint64_t seed, bool check)
{
    for (size_t offset = 0; offset < buffer->size; offset += HUGE_BLOCK) {
        size_t left = buffer->size - offset, size = left < HUGE_BLOCK ? left : HUGE_BLOCK, block = offset / HUGE_BLOCK;
        if (settings.small_memory && block > 1 && left > 2 * HUGE_BLOCK)
            continue;
        note("the block at %zu", offset);
        if (check)
            expect_pattern(buffer->data + offset, size, seed + block);
        else
            fill(buffer->data + offset, size, seed + block);
    }
}

PROCESS_PAIR(largest_message, .needs = HUGE, .cases = "send write read")
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    size_t size = side->port.max_msg_sz;
    side->options.timeout = 22; /* 17 s: one request may keep a slow device busy that long */
    struct link *link = connect_link(side);
    struct buffer *buffer = new_huge_buffer(side, size);
    bool source = side->requester != (opcode == IBV_WR_RDMA_READ);
    if (source)
        each_block(buffer, 1, false);
    if (!side->requester && opcode == IBV_WR_SEND)
        RECEIVE(link, 1, part(buffer, 0, size));
    struct remote remote = swap_remote(side, remote_of(buffer));
    if (side->requester)
        PERFORM(link, opcode, .local = part(buffer, 0, size), .remote = remote);
    else if (opcode == IBV_WR_SEND)
        expect_receive(link, 1, size);
    send_marker(link);
    if (!source)
        each_block(buffer, 1, true);
}

SOLO(message_too_long, .needs = HUGE, .cases = "by_one_byte by_wrapping_32_bits")
{
    size_t size = side->port.max_msg_sz;
    struct link *link = loop_link(side);
    struct buffer *buffer = new_huge_buffer(side, size);
    struct ibv_sge list[] = {part(buffer, 0, 1), part(buffer, 0, size), part(buffer, 0, size)};
    RECEIVE(link, 1, part(link->buffer, 0, KIB));
    PERFORM_FAILS(IBV_WC_LOC_LEN_ERR, link, IBV_WR_SEND, .list = list, .count = is_case(side, "by_one") ? 2 : 3);
    expect_flushed(link->recv_cq, 1, 1);
}

PAIR(offsets_past_4_gib, .needs = HUGE)
{
    enum { SIZE = 100 * KIB };
    const size_t across = 4 * GIB - 1000, beyond = 4 * GIB + MIB + 1, end = 4 * GIB + 2 * MIB;
    if (side->device.max_mr_size < end)
        skip("the device has no regions that large");
    struct link *link = connect_link(side);
    struct buffer *buffer = new_huge_buffer(side, end);
    RECEIVE(link, 1, part(buffer, end - SIZE, SIZE));
    struct remote remote = swap_remote(side, remote_of(buffer));
    if (side->requester) {
        fill(buffer->data + beyond, SIZE, 1);
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(buffer, beyond, SIZE), .remote = at(remote, beyond));
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(buffer, beyond, SIZE), .remote = at(remote, across));
        PERFORM(link, IBV_WR_RDMA_READ, .local = part(buffer, across, SIZE), .remote = at(remote, beyond));
        PERFORM(link, IBV_WR_SEND, .local = part(buffer, across, SIZE));
        PERFORM_FAILS(IBV_WC_REM_ACCESS_ERR, link, IBV_WR_RDMA_READ, .local = part(link->buffer, 0, 8),
                      .remote = at(remote, end - 7));
    } else {
        expect_receive(link, 1, SIZE);
        expect_pattern(buffer->data + end - SIZE, SIZE, 1);
    }
    expect_pattern(buffer->data + across, SIZE, 1);
    expect_pattern(buffer->data + beyond, SIZE, 1);
    expect_bytes(buffer->data, 2 * MIB, 0); /* where a truncated offset would have landed */
}
