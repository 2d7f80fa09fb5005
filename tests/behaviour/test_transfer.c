/* Successful SEND, WRITE and READ: sizes, alignments, lists, inline data, signalling and order. */
#include "suite.h"

static bool is_send(enum ibv_wr_opcode opcode) { return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM; }

static void expect_arrival(struct link *link, enum ibv_wr_opcode opcode, size_t size, uint32_t seed)
{
    struct ibv_wc wc = expect_receive(link, seed, size);
    CHECK_EQ(wc.opcode, is_send(opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
    CHECK_EQ(!!(wc.wc_flags & IBV_WC_WITH_IMM), opcode != IBV_WR_SEND);
    if (opcode != IBV_WR_SEND)
        CHECK_EQ(be32toh(wc.imm_data), ~seed);
}

/* Moves `size` bytes from offset `from` on one side to offset `to` on the other, and checks them. */
static void transfer(struct link *link, size_t size, size_t from, size_t to, unsigned flags)
{
    enum { MARGIN = 256 };
    static _Thread_local uint32_t seed;
    struct side *side = link->side;
    enum ibv_wr_opcode opcode = case_opcode(side);
    bool read = opcode == IBV_WR_RDMA_READ, source = side->requester != read;
    bool consumes_receive = !read && opcode != IBV_WR_RDMA_WRITE;
    size_t start = source ? from : to + link->header;
    note("%zu bytes from offset %zu to %zu", size, from, to);
    seed++;

    if (source)
        fill(link->data + start, size, seed);
    if (!side->requester && consumes_receive)
        RECEIVE(link, seed, is_send(opcode) ? part(link->buffer, to, link->header + size + seed % 2 * 9) : NOTHING);
    meet(side);
    if (side->requester)
        PERFORM(link, opcode, .id = seed, .local = part(link->buffer, start, size), .flags = flags,
                .remote = at(link->remote, read ? from : to), .immediate = ~seed);
    else if (consumes_receive)
        expect_arrival(link, opcode, size, seed);
    if (!consumes_receive)
        send_marker(link);
    expect_blank(link->data, source ? from : to);
    expect_pattern(link->data + start, size, seed);
    expect_blank(link->data + start + size, MARGIN);
    blank(link->data, start + size);
}

static void transfer_many_sizes(struct side *side)
{
    /* Ethernet may lose part of a long burst, and UC does not resend. */
    bool lossy = side->type == IBV_QPT_UC && side->port.link_layer == IBV_LINK_LAYER_ETHERNET;
    size_t mtu = (size_t)128 << side->options.mtu;
    size_t limit = side->type == IBV_QPT_UD ? mtu : lossy ? 64 * KIB + 1 : 5 * MIB + 3;
    const size_t edges[] = {1, 4, 8, 32, 64, 256, mtu, 2 * mtu, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB};
    side->options.buffer_size = limit + KIB;
    struct link *link = connect_link(side);
    for (size_t i = 0; i < COUNT(edges); i++)
        for (size_t size = edges[i] - 1; size <= edges[i] + 1 && size <= limit; size++)
            transfer(link, size, size % 2 * (i + 1), size % 4 * (2 * i + 1), 0);
    transfer(link, limit, 3, 61, 0);
    expect_blank(link->data, link->buffer->size);
    expect_empty(link->send_cq);
    expect_empty(link->recv_cq);
}

PAIR(send_sizes, .types = RC | UC | UD, .cases = "send send_imm") { transfer_many_sizes(side); }
PAIR(write_sizes, .types = RC | UC, .cases = "write write_imm") { transfer_many_sizes(side); }
PAIR(read_sizes, .cases = "read") { transfer_many_sizes(side); }

PAIR(smallest_mtu, .cases = "send write read", .needs = MANUAL_STATES)
{
    side->options.mtu = IBV_MTU_256;
    struct link *link = connect_link(side);
    const size_t sizes[] = {255, 256, 257, 512, 513, 30001};
    for (size_t i = 0; i < COUNT(sizes); i++)
        transfer(link, sizes[i], i, 7, 0);
}

PAIR(psn_wraps_anywhere_in_a_message, .cases = "send write read", .needs = MANUAL_STATES)
{
    for (uint32_t before_wrap = 0; before_wrap <= 4; before_wrap++) {
        side->options.psn = -before_wrap & PSN_MASK;
        struct link *link = connect_link(side);
        transfer(link, 3 * mtu_bytes(link), 0, 0, 0);
        transfer(link, 3 * mtu_bytes(link), 0, 0, 0);
    }
}

PAIR(inline_sizes, .types = RC | UC, .cases = "send send_imm write write_imm")
{
    struct link *link = connect_link(side);
    for (size_t size = 0; size <= side->options.cap.max_inline_data; size += size < 9 ? 1 : 11)
        transfer(link, size, 1, 3, IBV_SEND_INLINE);
}

PAIR(inline_data_is_copied_at_once_and_needs_no_key, .types = RC | UC | UD)
{
    enum { MESSAGES = 8, SIZE = 60, SLOT = 128 };
    struct link *link = connect_link(side);
    for (int i = 0; !side->requester && i < MESSAGES; i++)
        RECEIVE(link, i, part(link->buffer, i * SLOT, SLOT));
    meet(side);
    for (int i = 0; side->requester && i < MESSAGES; i++) {
        uint8_t unregistered[SIZE];
        struct ibv_sge halves[] = {{(uintptr_t)unregistered, 13, 0xdead}, {(uintptr_t)unregistered + 13, SIZE - 13, 0}};
        fill(unregistered, SIZE, i);
        POST(link, IBV_WR_SEND, .id = i, .list = halves, .count = 2, .flags = IBV_SEND_INLINE);
        blank(unregistered, SIZE);
    }
    for (int i = 0; i < MESSAGES; i++)
        if (side->requester) {
            expect_completion(link->send_cq, i, IBV_WC_SUCCESS);
        } else {
            expect_receive(link, i, SIZE);
            expect_pattern(link->data + i * SLOT + link->header, SIZE, i);
        }
}

PAIR(inline_data_survives_a_retry, .needs = RNR)
{
    struct link *link = connect_link(side);
    if (side->requester) {
        fill(link->data, 64, 1);
        POST(link, IBV_WR_SEND, .local = part(link->buffer, 0, 64), .flags = IBV_SEND_INLINE);
        blank(link->data, 64);
        settle();
    }
    meet(side);
    if (side->requester) {
        expect_completion(link->send_cq, 0, IBV_WC_SUCCESS);
    } else {
        RECEIVE(link, 0, part(link->buffer, 0, 64));
        expect_receive(link, 0, 64);
        expect_only(link->buffer, 0, 64, 1);
    }
}

enum { PIECES = 4 };
struct scattered {
    struct buffer *buffers[PIECES];
    struct ibv_sge list[PIECES];
};

/* Each piece is a region of its own, so each has its own key and guards. */
static struct scattered scatter(struct side *side, const size_t *lengths, const uint8_t *content)
{
    struct scattered pieces;
    for (int i = 0; i < PIECES; i++) {
        pieces.buffers[i] = new_buffer(side, lengths[i], IBV_ACCESS_LOCAL_WRITE);
        pieces.list[i] = part(pieces.buffers[i], 0, lengths[i]);
        if (content) {
            memcpy(pieces.buffers[i]->data, content, lengths[i]);
            content += lengths[i];
        }
    }
    return pieces;
}

static void gather(uint8_t *whole, const struct scattered *pieces)
{
    for (int i = 0; i < PIECES; i++)
        whole = mempcpy(whole, pieces->buffers[i]->data, pieces->buffers[i]->size);
}

static void scatter_and_gather(struct side *side, size_t size)
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    side->options.buffer_size = size + KIB;
    struct link *link = connect_link(side);
    bool source = side->requester != (opcode == IBV_WR_RDMA_READ);
    const size_t sent[] = {1, size / 2, 6, size - size / 2 - 7};
    /* The first piece is shorter than a UD header, and the last has room to spare. */
    const size_t received[] = {17, size / 3 + link->header, 1, size - size / 3};
    if (source)
        fill(link->data, size, 5);
    struct scattered pieces = scatter(side, side->requester ? sent : received, source ? link->data : NULL);
    if (!side->requester && opcode == IBV_WR_SEND) {
        struct ibv_recv_wr wr = {.sg_list = pieces.list, .num_sge = PIECES}, *bad;
        CHECK_OK(ibv_post_recv(link->qp, &wr, &bad));
    }
    meet(side);
    if (side->requester)
        PERFORM(link, opcode, .list = pieces.list, .count = PIECES, .remote = link->remote);
    else if (opcode == IBV_WR_SEND)
        expect_receive(link, 0, size);
    if (opcode != IBV_WR_SEND)
        send_marker(link);
    if (side->requester || opcode == IBV_WR_SEND)
        gather(link->data, &pieces);
    size_t start = source ? 0 : link->header;
    blank(link->data, start);
    expect_only(link->buffer, start, size, 5);
}

PAIR(short_lists, .types = RC | UC | UD, .cases = "send") { scatter_and_gather(side, 201); }

PAIR(long_lists, .cases = "send write read")
{
    if (is_case(side, "read") && side->device.max_sge_rd < PIECES)
        skip("the device has no READ with that many SGEs");
    const size_t sizes[] = {99, 20 * KIB + 1, MIB + 7};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        note("%zu bytes", sizes[i]);
        scatter_and_gather(side, sizes[i]);
    }
}

PAIR(empty_rdma_checks_no_key, .cases = "write read")
{
    struct link *link = connect_link(side);
    if (side->requester)
        PERFORM(link, case_opcode(side), .remote = {0xdead0000, ~link->remote.rkey});
    send_marker(link);
}

PAIR(only_signalled_requests_complete, .types = RC | UC | UD, .cases = "chosen all")
{
    enum { MESSAGES = 12 };
    bool all = side->options.signal_all = is_case(side, "all");
    struct link *link = connect_link(side);
    for (int id = 1; !side->requester && id <= MESSAGES; id++)
        RECEIVE(link, id, part(link->buffer, 0, 64));
    meet(side);
    for (int id = 1; side->requester && id <= MESSAGES; id++)
        POST(link, IBV_WR_SEND, .id = id, .local = part(link->buffer, 0, id), .unsignalled = all || id % 4);
    for (int id = 1; id <= MESSAGES; id++)
        if (!side->requester)
            expect_receive(link, id, id);
        else if (all || id % 4 == 0)
            expect_completion(link->send_cq, id, IBV_WC_SUCCESS);
    expect_empty(link->send_cq);
}

PAIR(mixed_requests_complete_and_land_in_order)
{
    enum { ROUNDS = 12, SLOT = 300 * KIB };
    side->options.buffer_size = (2 * ROUNDS + 1) * SLOT;
    struct link *link = connect_link(side);
    struct request requests[3 * ROUNDS];
    struct ibv_send_wr chain[3 * ROUNDS], *bad;
    for (int i = 0; i < ROUNDS; i++) {
        size_t size = i % 3 ? (size_t)i * 100 : SLOT;
        /* A READ sees the WRITE before it, and so does whoever receives the SEND after it. */
        struct remote target = at(link->remote, i * SLOT);
        requests[3 * i] = REQUEST(IBV_WR_RDMA_WRITE, .local = part(link->buffer, i * SLOT, size), .remote = target);
        requests[3 * i + 1] = REQUEST(IBV_WR_SEND, .local = part(link->buffer, 0, i));
        requests[3 * i + 2] =
            REQUEST(IBV_WR_RDMA_READ, .local = part(link->buffer, (ROUNDS + i) * SLOT, size), .remote = target);
        if (side->requester)
            fill(link->data + i * SLOT, size, i);
        else
            RECEIVE(link, i, part(link->buffer, 2 * ROUNDS * SLOT, ROUNDS));
    }
    for (size_t i = 0; i < COUNT(chain); i++) {
        requests[i].id = i;
        chain[i] = send_wr(link, &requests[i]);
        chain[i].next = i + 1 < COUNT(chain) ? &chain[i + 1] : NULL;
    }
    meet(side);
    if (side->requester)
        CHECK_OK(ibv_post_send(link->qp, chain, &bad));
    for (int i = 0; i < ROUNDS; i++) {
        for (int id = 3 * i; side->requester && id < 3 * i + 3; id++)
            expect_completion(link->send_cq, id, IBV_WC_SUCCESS);
        if (!side->requester)
            expect_receive(link, i, i);
        expect_pattern(link->data + (side->requester ? ROUNDS + i : i) * SLOT, requests[3 * i].local.length, i);
    }
}

PAIR(later_write_wins)
{
    side->options.buffer_size = MIB + 64;
    struct link *link = connect_link(side);
    if (side->requester) {
        fill(link->data + MIB, 64, 2);
        POST(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, MIB), .remote = link->remote, .unsignalled = true);
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, MIB, 64), .remote = at(link->remote, MIB - 64));
    }
    send_marker(link);
    if (!side->requester)
        expect_only(link->buffer, MIB - 64, 64, 2);
}

PAIR(fence_waits_for_the_read_before_it)
{
    enum { SIZE = 200 * KIB };
    side->options.buffer_size = 2 * SIZE;
    struct link *link = connect_link(side);
    if (!side->requester)
        fill(link->data, SIZE, 1);
    meet(side);
    if (side->requester) {
        struct ibv_sge local = part(link->buffer, 0, SIZE);
        POST(link, IBV_WR_RDMA_READ, .local = local, .remote = link->remote, .unsignalled = true);
        PERFORM(link, IBV_WR_RDMA_WRITE, .local = local, .remote = at(link->remote, SIZE), .flags = IBV_SEND_FENCE);
    }
    send_marker(link);
    expect_pattern(link->data + (side->requester ? 0 : SIZE), SIZE, 1);
}

PAIR(reads_beyond_the_limit_wait_their_turn)
{
    enum { READS = 32, SIZE = 1000 };
    side->options.reads_out = side->options.reads_in = 1;
    struct link *link = connect_link(side);
    if (!side->requester)
        fill(link->data, READS * SIZE, 3);
    meet(side);
    for (int i = 0; side->requester && i < READS; i++)
        POST(link, IBV_WR_RDMA_READ, .id = i, .local = part(link->buffer, i * SIZE, SIZE),
             .remote = at(link->remote, i * SIZE));
    for (int i = 0; side->requester && i < READS; i++)
        expect_completion(link->send_cq, i, IBV_WC_SUCCESS);
    expect_only(link->buffer, 0, READS * SIZE, 3);
}

PAIR(both_directions_at_once, .cases = "send write read")
{
    enum { MESSAGES = 8, SIZE = 512 * KIB + 8, HALF = MESSAGES * SIZE };
    enum ibv_wr_opcode opcode = case_opcode(side);
    bool read = opcode == IBV_WR_RDMA_READ;
    side->options.buffer_size = 2 * HALF;
    struct link *link = connect_link(side);
    fill(link->data, HALF, side->requester);
    for (int i = 0; opcode == IBV_WR_SEND && i < MESSAGES; i++)
        RECEIVE(link, i, part(link->buffer, HALF + i * SIZE, SIZE));
    meet(side);
    for (int i = 0; i < MESSAGES; i++)
        POST(link, opcode, .id = i, .local = part(link->buffer, read * HALF + i * SIZE, SIZE),
             .remote = at(link->remote, !read * HALF + i * SIZE));
    for (int i = 0; i < MESSAGES; i++) {
        expect_completion(link->send_cq, i, IBV_WC_SUCCESS);
        if (opcode == IBV_WR_SEND)
            expect_receive(link, i, SIZE);
    }
    /* A READ returns only after the WRITEs before it have landed. */
    PERFORM(link, IBV_WR_RDMA_READ, .remote = link->remote);
    meet(side);
    expect_pattern(link->data + HALF, HALF, !side->requester);
}

/* The specification does not promise this order, but adapters keep it and programs rely on it. */
PAIR(write_lands_last_byte_last_without_a_verbs_call)
{
    const size_t sizes[] = {1, 8, 65, 4097, 70001, MIB};
    side->options.buffer_size = MIB;
    struct link *link = connect_link(side);
    for (uint8_t round = 1; round <= 4 * COUNT(sizes); round++) {
        size_t size = sizes[round % COUNT(sizes)];
        note("%zu bytes", size);
        meet(side);
        if (side->requester) {
            memset(link->data, round, size);
            PERFORM(link, IBV_WR_RDMA_WRITE, .local = part(link->buffer, 0, size), .remote = link->remote);
        } else {
            AWAIT(__atomic_load_n(link->data + size - 1, __ATOMIC_ACQUIRE) == round);
            expect_bytes(link->data, size, round);
        }
    }
}

PAIR(posted_work_proceeds_without_a_verbs_call_on_either_side, .cases = "send write read")
{
    enum ibv_wr_opcode opcode = case_opcode(side);
    bool source = side->requester != (opcode == IBV_WR_RDMA_READ);
    size_t size = side->options.buffer_size = 3 * MIB;
    struct link *link = connect_link(side);
    if (source)
        memset(link->data, 1, size);
    if (!side->requester)
        RECEIVE(link, 0, part(link->buffer, 0, size));
    meet(side);
    if (side->requester)
        POST(link, opcode, .local = part(link->buffer, 0, size), .remote = link->remote);
    AWAIT(__atomic_load_n(link->data + size - 1, __ATOMIC_ACQUIRE) == 1);
    meet(side);
    if (side->requester)
        expect_completion(link->send_cq, 0, IBV_WC_SUCCESS);
    meet(side);
    expect_bytes(link->data, size, 1);
}

PAIR(completed_send_outlives_its_qp)
{
    struct link *link = connect_link(side);
    if (!side->requester)
        RECEIVE(link, 0, part(link->buffer, 0, link->buffer->size));
    meet(side);
    if (side->requester) {
        fill(link->data, link->buffer->size, 4);
        PERFORM(link, IBV_WR_SEND, .local = part(link->buffer, 0, link->buffer->size));
        blank(link->data, link->buffer->size);
    } else {
        expect_receive(link, 0, link->buffer->size);
        expect_pattern(link->data, link->buffer->size, 4);
    }
    /* Neither waits for the other: the responder's acknowledgement must get out all the same. */
    CHECK_OK(destroy(side, link->qp));
}

SOLO(two_qps_of_one_context, .types = RC | UC | UD)
{
    struct link *sender = new_link(side), *receiver = new_link(side);
    join_links(sender, receiver);
    fill(sender->data, 200, 1);
    RECEIVE(receiver, 1, part(receiver->buffer, 0, 240));
    PERFORM(sender, IBV_WR_SEND, .id = UINT64_MAX, .local = part(sender->buffer, 0, 200));
    expect_receive(receiver, 1, 200);
    expect_pattern(receiver->data + receiver->header, 200, 1);
}
